"""What only a GPU can show: graphs, streams, memory, races and huge tensors."""

import warnings

import pytest
import torch
from moe_cases import assert_accurate, assert_same_bits, assert_zero_b_changes_no_bit, check, make_case

from sparsemesh import ForwardConfig, MoE, MoEConfig, Tile, fused_moe
from sparsemesh.core.notices import warn_once
from sparsemesh.moe import reference
from sparsemesh.tools.moe.cases import FACTORS, MATRICES

pytestmark = pytest.mark.gpu

LAYOUTS = {
    "default": {},
    "pair": {"pair": True, "bias": True, "dtype": torch.float16},
    "transposed": {"transposed": True, "activation": "geglu_tanh"},
    "gpt-oss": {"interleaved": True, "transposed": True, "activation": "gpt_oss", "bias": True},
    "ungated": {"activation": "relu2"},
}
# They take short, medium and large tiles. No size is a multiple of a tile, and persistent programs take many turns.
SHAPES = {
    "few-rows": (100, 1032, 520, 40, 4),
    "some-rows": (700, 1032, 520, 40, 4),
    "many-rows": (5001, 1032, 520, 9, 4),
    "wide": (3001, 1032, 2184, 33, 4),
}


@pytest.mark.usefixtures("dirty_memory")
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("shape", "kernels"), [*((shape, "fastest") for shape in SHAPES), ("few-rows", "triton"), ("many-rows", "triton")]
)
@pytest.mark.filterwarnings("ignore:.*left out")
def test_every_bucket_in_every_layout(shape, kernels, layout, monkeypatch):
    if kernels == "triton":
        monkeypatch.setattr("sparsemesh.core.backends.why_missing", lambda: "left out")
    case = make_case(*SHAPES[shape], **LAYOUTS[layout])
    case.indices[case.indices == 1] = -1  # An empty expert, and slots with none.
    results = check(case)
    assert not results["down"][1].any()
    assert_same_bits(case.run(), results)


@pytest.mark.parametrize("shape", SHAPES)
def test_results_repeat_beside_a_busy_stream(shape):
    case, noise, side = make_case(*SHAPES[shape]), torch.randn(2048, 2048, device="cuda"), torch.cuda.Stream()
    first = case.run()
    for _ in range(30):
        with torch.cuda.stream(side):
            noise @ noise
        assert_same_bits(case.run(), first)


@pytest.mark.usefixtures("dirty_memory")
def test_autocast_on_the_large_tiles():
    case = make_case(*SHAPES["wide"], dtype=torch.float32)
    ours, plain = (case.run(torch.autocast("cuda", torch.bfloat16)(f)) for f in (fused_moe, reference.fused_moe))
    assert_accurate(ours, plain, case.double().run(reference.fused_moe))


@pytest.mark.parametrize("shape", ["few-rows", "wide"])
def test_a_cuda_graph_follows_new_routing(shape):
    case, other = make_case(*SHAPES[shape]), make_case(*SHAPES[shape], seed=1)
    case.run()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = case.run()
    for indices in (other.indices, torch.zeros_like(other.indices)):
        case.indices.copy_(indices)
        graph.replay()
        assert_same_bits(replayed, case.run())


# The layouts share one pair of ranks, and so the thin GEMMs' binaries. Other ranks take the default layout.
ADAPTERS = {
    **{name: layout | {"ranks": (16, 24)} for name, layout in LAYOUTS.items()},
    "ranks-1-64": {"ranks": (1, 64)},
    "rank-256-contiguous": {"ranks": (256, 0), "as_peft": False},
}


@pytest.mark.usefixtures("dirty_memory")
@pytest.mark.parametrize(
    ("adapter", "shape", "kernels"),
    [
        *((adapter, "many-rows", "fastest") for adapter in ADAPTERS),
        *((adapter, "few-rows", "fastest") for adapter in ("default", "pair", "gpt-oss")),
        *((adapter, "many-rows", "triton") for adapter in ("default", "gpt-oss", "ranks-1-64")),
        ("default", "few-rows", "triton"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*left out")
def test_lora_is_accurate_repeats_and_changes_no_bit_at_zero(adapter, shape, kernels, monkeypatch):
    if kernels == "triton":
        monkeypatch.setattr("sparsemesh.core.backends.why_missing", lambda: "left out")
    case = make_case(*SHAPES[shape], **ADAPTERS[adapter])
    case.indices[case.indices == 1] = -1
    results = check(case, frozen=MATRICES)
    assert not any(results[name][1].any() for name in FACTORS if name in results)
    assert_same_bits(case.run(frozen=MATRICES), results)
    assert_zero_b_changes_no_bit(case)


@pytest.mark.parametrize("shape", ["few-rows", "many-rows"])
def test_lora_in_a_cuda_graph_follows_new_routing_and_new_factors(shape):
    case, other = (make_case(*SHAPES[shape], seed=seed, **ADAPTERS["default"]) for seed in (0, 1))
    case.run(frozen=MATRICES)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = case.run(frozen=MATRICES)
    case.indices.copy_(other.indices)
    for name in FACTORS:
        case.tensors[name].copy_(other.tensors[name])
    graph.replay()
    assert_same_bits(replayed, case.run(frozen=MATRICES))


def test_the_layer_never_waits_for_the_device():
    layer = MoE(64, 48, 8, 2, score="sigmoid", num_groups=4, top_groups=2, bias=True, device="cuda")
    x = torch.randn(70, 64, device="cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        with torch.autocast("cuda", torch.bfloat16):
            out, loss = layer(x, return_loss=True)
        (out.sum() + loss).backward()
        with pytest.raises(RuntimeError, match="synchroniz"):
            loss.item()
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_the_allocator_agrees_on_what_is_kept():
    case = make_case(8192, 2048, 768, 128, 8)
    leaves, before = case.leaves(), torch.cuda.memory_allocated()
    out = case.call(fused_moe, leaves)
    assert 192 * 2**20 < torch.cuda.memory_allocated() - before - out.nbytes <= 200 * 2**20
    with torch.no_grad():
        out = case.call(fused_moe, leaves)
    assert torch.cuda.memory_allocated() - before == out.nbytes


def _need_gib(size):
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < size * 2**30:
        pytest.skip(f"needs {size} GiB of free GPU memory")


@pytest.mark.parametrize("width", [1024, 1023], ids=["aligned", "odd"])
def test_tokens_past_two_to_the_31_elements(width):
    """Only the first and last tokens have an upstream gradient, so a small problem knows every answer."""
    _need_gib(50)
    small, tokens = make_case(512, width, 512, 4, 1, bias=True), 2**21 + 2**13
    ends = torch.cat((torch.arange(256), torch.arange(tokens - 256, tokens))).cuda()

    def embed(rows, filler):
        return rows.new_full((tokens, rows.shape[1]), filler).index_copy_(0, ends, rows)

    large = make_case(1, width, 512, 4, 1)
    large.tensors = small.tensors | {name: embed(small.tensors[name], 1) for name in ("x", "weights")}
    large.indices, large.upstream = embed(small.indices, 0), embed(small.upstream, 0)
    ours = {name: value[ends] if len(value) == tokens else value for name, value in large.run().items()}
    assert_accurate(ours, small.run(reference.fused_moe), small.double().run(reference.fused_moe))


@pytest.mark.parametrize("width", [2048, 2047], ids=["aligned", "odd"])
def test_matrices_past_two_to_the_31_elements(width):
    _need_gib(35)
    small, experts = make_case(300, width, 1024, 2, 2), 1030
    large = make_case(300, width, 1024, 2, 2)
    for name in ("gate_up", "down"):
        large.tensors[name] = small.tensors[name].new_zeros(experts, *small.tensors[name].shape[1:])
        large.tensors[name][-2:] = small.tensors[name]
    large.indices += experts - 2
    results = large.run()
    assert not results["down"][:-2].any()
    ours = {name: value[-2:] if len(value) == experts else value for name, value in results.items()}
    assert_accurate(ours, small.run(reference.fused_moe), small.double().run(reference.fused_moe))


def test_a_config_that_does_not_fit_is_refused():
    tile = Tile(64, 128, 256, stages=6)
    with pytest.raises(ValueError, match="config does not fit"):
        make_case(300, 2048, 2048).run(config=MoEConfig(ForwardConfig(tile, tile)))


def test_the_slow_path_warns_once_and_names_the_cause():
    case = make_case(dtype=torch.float64)
    warn_once.cache_clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.testing.assert_close(case.run(), case.run(reference.fused_moe))
    assert ["float64" in str(w.message) for w in caught if "sparsemesh:" in str(w.message)] == [True]
