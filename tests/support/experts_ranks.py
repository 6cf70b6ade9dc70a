"""Rank programs for the tests of `ExpertParallel`. A rank's process has to be able to import them."""

import time
import warnings
from dataclasses import replace
from datetime import timedelta
from functools import partial

import pytest
import symmetric_on_cpu
import torch
import torch.distributed as dist
from racing import race
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.checkpoint import checkpoint

from sparsemesh import ExpertParallel
from sparsemesh.hopper import launch
from sparsemesh.moe import reference
from sparsemesh.tools.bench.timing import captured
from sparsemesh.tools.check.accuracy import inaccuracy
from sparsemesh.tools.check.findings import change
from sparsemesh.tools.moe.cases import Layer
from sparsemesh.tools.moe.parallel.spread import Scenario
from sparsemesh.tools.moe.parallel.transports import check_transports, examine

LAYER = Layer(64, 32, 2, 3)
ADAPTED = replace(LAYER, ranks=(16, 5))
TOKENS = torch.randint(1, 64, (4, 40), generator=torch.Generator().manual_seed(0))


def _share(device, layer=LAYER, tokens=24, **options):
    return Scenario(layer, tokens, **options).spread(dist.get_world_size(), device).share(dist.get_rank())


def _parallel(**options):
    return ExpertParallel(LAYER.experts * dist.get_world_size(), **{"waves": 2, "timeout": 60} | options)


def _error(work):
    try:
        work()
    except (ValueError, RuntimeError) as error:
        return str(error)
    return "no error"


def _same(first, second):
    return all(torch.equal(first[name], second[name]) for name in first)


def life_of_a_pool(device):
    parallel, share = _parallel(max_tokens=24, capacity_factor=1), _share(device, hosts="the last")
    found = {"auto": (parallel.transport, _parallel().transport)}
    narrow = _share(device, replace(LAYER, model_width=32 + 8 * dist.get_rank()))
    found["first call"] = _error(lambda: narrow.run(parallel))
    found["overflow"] = bool(share.call(parallel, share.tensors).isnan().all())
    torch.get_device_module(device).synchronize()
    found["next call"] = _error(lambda: share.run(parallel))
    parallel.clear(capacity_factor=dist.get_world_size())
    first, wide = share.run(parallel), _share(device, replace(LAYER, model_width=256))
    found["wider"] = _error(lambda: wide.run(parallel))
    out = share.call(parallel, share.leaves())
    parallel.close()
    found["closed"] = _error(lambda: out.backward(share.upstream))
    parallel.reserve(256, 3, torch.bfloat16)
    found["again"] = bool(wide.run(parallel)["out"].isfinite().all()) and _same(first, share.run(parallel))
    odd = _share(device, replace(LAYER, model_width=20))
    found["odd"] = _same(odd.run(parallel), odd.run(_parallel()))
    found["odd, forced"] = _error(lambda: odd.run(_parallel(transport="symmetric", max_tokens=24)))
    parallel.check()
    return found


def assert_lived(found):
    assert found["auto"] == ("symmetric", "collectives")
    assert "disagree on H: rank 0 of the group has 32, and rank 1 has 40" in found["first call"]
    assert "raise capacity_factor above 2.00" in found["next call"]
    assert ".reserve()" in found["wider"]
    assert "has been closed" in found["closed"]
    assert "an H that is a multiple of 8" in found["odd, forced"]
    for name in ("overflow", "again", "odd", "compiled symmetric", "compiled collectives"):
        assert found[name] is True, name


def compiled(device, backend, layer=LAYER, counts=(24, 17)):
    """Whether each transport gives the same bits compiled, and symmetric memory with no graph break."""
    found = {}
    for transport in ("symmetric", "collectives"):
        parallel, shares = _parallel(transport=transport, max_tokens=24), [_share(device, layer, n) for n in counts]
        traced = torch.compile(
            lambda *a, p=parallel, **k: p(*a, **k), fullgraph=transport == "symmetric", backend=backend
        )
        found[f"compiled {transport}"] = all([_same(share.run(traced), share.run(parallel)) for share in shares])  # noqa: C419
        torch.compiler.reset()
    return found


def abandoned(device):
    """The last rank never makes the call."""
    dist.barrier()
    group = dist.new_group(timeout=timedelta(seconds=5))
    parallel, began = _parallel(group=group), time.monotonic()
    if parallel.rank == parallel.size - 1:
        return {}
    return {"abandoned": (_error(lambda: _share(device).run(parallel)), time.monotonic() - began)}


def late(device):
    """Rank 0 never makes the second call."""
    parallel, share = _parallel(transport="symmetric", max_tokens=24, timeout=2), _share(device)
    share.run(parallel)
    parallel.clear()
    if parallel.rank:
        share.call(parallel, share.tensors)
    found = {"late": _error(parallel.check)}
    dist.barrier()
    return found


def under_autocast(device):
    """With float32 parameters and tokens, whose gradients are wider than what travels."""
    spread = Scenario(replace(LAYER, dtype=torch.float32), 400).spread(dist.get_world_size(), device)
    exact = spread.cut(spread.whole.double().run(reference.fused_moe), dist.get_rank())
    with torch.autocast(device.type, torch.bfloat16):
        ours = spread.share(dist.get_rank()).run(_parallel(transport="symmetric", max_tokens=400))
        plain = spread.cut(spread.whole.run(reference.fused_moe), dist.get_rank())
    return {"autocast": next(filter(None, (inaccuracy(n, ours[n], plain[n], exact[n]) for n in ours)), None)}


def in_a_graph(device, layer=LAYER):
    """Whether a graph follows new routing, and how often a step waits for a whole stream."""
    share, other, waits, results = _share(device, layer), _share(device, hosts="the last"), {}, {}
    for transport in ("collectives", "symmetric"):
        parallel = _parallel(transport=transport, max_tokens=24)
        share.run(parallel)
        torch.cuda.set_sync_debug_mode("warn")
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            share.run(parallel)
        torch.cuda.set_sync_debug_mode("default")
        waits[transport] = sum("called a synchronizing" in str(each.message) for each in caught)
    replay = captured(lambda: results.update(share.run(parallel)))
    share.indices.copy_(other.indices)
    replay(), replay()
    return {"graph": _same(results, share.run(parallel)), "waits": waits}


def collapsed(device):
    """An ordinary loop whose host is far ahead when the router collapses, eagerly and then in a graph."""
    parallel, spread, share = _parallel(max_tokens=24, capacity_factor=1.9), _share(device), _share(device)
    crowded, down, found = _share(device, hosts="the last"), share.tensors["down"], {}
    optimizer = torch.optim.AdamW([down], lr=0.01, fused=True, capturable=True)

    def step():
        down.grad = share.run(parallel)["down"]
        optimizer.step()

    def outcome(work, routed):
        before = down.clone()
        share.indices.copy_(routed.indices)
        torch.cuda._sleep(10**8)
        raised, checked, flag = _error(work), _error(parallel.check), parallel.found_inf.item()
        parallel.clear()
        return "capacity_factor" in raised, "capacity_factor" in checked, flag, torch.equal(down, before)

    found["eager steps"] = [outcome(step, routed) for routed in (spread, crowded, spread)]
    replay = captured(step)
    found["replayed steps"] = [outcome(replay, routed) for routed in (spread, crowded, spread)]
    parallel.close()
    return found


def first_in_a_graph(device):
    """With a dtype that no kernel has been built for."""
    share, results = _share(device, replace(LAYER, dtype=torch.float16)), {}
    parallel, on_collectives, graph = _parallel(max_tokens=24), _parallel(), torch.cuda.CUDAGraph()

    def capture(layer, graph):
        with torch.cuda.graph(graph):
            share.upstream.clone()  # torch warns of an empty graph.
            results.update(share.run(layer))

    refused = [partial(capture, each, torch.cuda.CUDAGraph()) for each in (on_collectives, parallel)]
    found = {"refusals": list(map(_error, refused))}
    parallel.reserve(LAYER.model_width, LAYER.top_k, torch.float16)
    if (error := _error(partial(capture, parallel, graph))) != "no error":
        return found | {"reserved": error}
    graph.replay()
    return found | {"reserved": _same(results, share.run(parallel))}


def crossed(device):
    """On collectives, with calls of different sizes."""
    parallel, shares = _parallel(), [_share(device, tokens=tokens) for tokens in (24, 17)]
    outs = [share.call(parallel, share.leaves()) for share in shares]
    return {"crossed": _error(lambda: outs[parallel.rank].backward(shares[parallel.rank].upstream))}


def failing_on_two_gpus(rank):
    for step in (crossed, collapsed, first_in_a_graph):
        rank.begin(step.__name__)
        rank.tell(step(rank.device))


def on_two_gpus(rank):
    found = {}
    for step in (life_of_a_pool, in_a_graph, under_autocast, lambda device: compiled(device, "inductor"), late):
        rank.begin(step.__name__)
        found |= step(rank.device)
    rank.tell(found)


def lora_on_two_gpus(rank):
    rank.tell(in_a_graph(rank.device, ADAPTED) | compiled(rank.device, "inductor", ADAPTED))


def step_of_a_model(folder, rank):
    """From the checkpoint in `before` to one in `after`, beside FSDP2 and with each layer recomputed."""
    from transformers import AutoConfig, AutoModelForCausalLM

    from sparsemesh import hf

    mesh = init_device_mesh(rank.device.type, (2, 2), mesh_dim_names=("dp", "ep"))
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder / "before"))
    hf.parallelize(model, mesh, transport="symmetric", max_tokens=TOKENS.shape[1], waves=2, timeout=60)
    hf.fully_shard(model, mesh)
    hf.load(model, folder / "before")
    model.train().gradient_checkpointing_enable()
    descend(model, TOKENS[dist.get_rank(), None].to(rank.device))
    model.expert_parallel.check()
    hf.save(model, folder / "after")


def descend(model, tokens):
    """Not Adam, which would hide a gradient of the wrong scale."""
    model(tokens, labels=tokens, use_cache=False).loss.backward()
    torch.optim.SGD(model.parameters(), lr=1).step()


def check_on_gpu(rank):
    check_transports(240, rank)


def race_without_a_wait(kernel, folder, scenario, device):
    with pytest.MonkeyPatch.context() as patch:
        symmetric_on_cpu.remove_wait(patch.setattr, kernel, folder)
        found = race(scenario, 4, 100, 3, device)
    launch._prepared.cache_clear()
    return found


def on_two(folder, rank):
    symmetric_on_cpu.share_memory(folder)
    # A second count of tokens compiles all again for any count, which is done below, with LoRA.
    found = life_of_a_pool(rank.device) | compiled(rank.device, "aot_eager", counts=[24])
    rank.tell(found | {"lora": compiled(rank.device, "aot_eager", ADAPTED)} | abandoned(rank.device))


def on_four(folder, rank):
    symmetric_on_cpu.share_memory(folder)
    check_transports(120, rank)


def padded_and_replayed(layer, tokens, rank):
    """The layer, with and without a checkpoint's hooks. Each is repeated, and so replayed."""

    def checkpointed(*arguments, **named):
        return checkpoint(lambda: parallel(*arguments, **named), use_reentrant=False)

    spread = Scenario(layer, tokens).spread(dist.get_world_size(), rank.device)
    parallel = ExpertParallel(layer.experts * dist.get_world_size(), waves=3)
    finding, share = examine(spread, parallel), spread.share(parallel.rank)
    rank.tell(finding or change(share.run(checkpointed), share.run(parallel), 1))
