"""A replayed call gives the bits of an ordinary one, on its own tensors. On a CPU, the emulator is the driver."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import pytest
import torch
from hopper_cases import LAYOUTS, MENU, forced
from moe_cases import KERNEL_DEVICE, assert_same_bits, make_case
from moe_on_cpu import in_chunks
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from sparsemesh import MoEConfig, fused_moe
from sparsemesh.core.replay.calls import forget_tapes
from sparsemesh.moe.menu import BACKWARD, FORWARD
from sparsemesh.moe.operators import moe_forward

pytestmark = pytest.mark.usefixtures("plays")


def cases(count=4, tokens=20, config="hopper-16", format=None, **layout):
    config = forced(MENU[config]) if isinstance(config, str) else config
    sizes = {"width": 64, "inner": 64, "dtype": torch.bfloat16} | layout
    made = [make_case(tokens, seed=seed, config=config, **sizes) for seed in range(count)]
    return [each.quantize(format) if format else each for each in made]


def infer(case):
    return {"out": case.call(fused_moe, case.tensors)}


def first_calls(run, given):
    return [forget_tapes() or run(each) for each in given]


def assert_replays(run, given, plays, each_call=1):
    """All the cases and results stay alive, so no two share an address."""
    expected = first_calls(run, given)
    forget_tapes()
    for found, wanted in zip([run(each) for each in given], expected, strict=True):
        assert_same_bits(found, wanted)
    assert len(plays) == each_call * (len(given) - 2)


def train(case):
    return case.run()


@pytest.mark.parametrize("config", ["hopper-8", "hopper-16"])
def test_inference(plays, config):
    assert_replays(infer, cases(config=config), plays)


def test_training(plays):
    assert_replays(train, cases(config="hopper-2x128"), plays, each_call=2)


def test_a_checkpoints_recomputation_in_two_halves(plays):
    def layer(*arguments, **named):
        return checkpoint(lambda: fused_moe(*arguments, **named).sin(), use_reentrant=False)

    assert_replays(lambda case: case.run(layer), cases(), plays, each_call=4)


def test_the_chunks_of_expert_parallelism(plays):
    def run(case):
        return in_chunks(case, 2, forced(MENU["hopper-2x128"]), with_weights=KERNEL_DEVICE == "cuda")

    # The interpreter's launches cannot be recorded: the sort, and the sum for the routing weights' gradient.
    assert_replays(
        run, [replace(each, options={}) for each in cases()], plays, each_call=5 if KERNEL_DEVICE == "cuda" else 4
    )


def test_inputs_that_are_cast_or_copied_first(plays):
    given = cases()
    for case in given:
        case.tensors |= {"x": case.tensors["x"].float(), "weights": case.tensors["weights"].T.contiguous().T}
    with torch.autocast(KERNEL_DEVICE, torch.bfloat16):
        assert_replays(infer, given, plays)
    with pytest.raises(TypeError, match=r"gate_up must be torch\.float32"):
        infer(given[0])


def misaligned(x):
    return x.new_empty(x.numel() + 1)[1:].view_as(x).copy_(x)


@pytest.mark.parametrize("change", [misaligned, lambda x: x.T.contiguous().T, lambda x: torch._neg_view(-x)])
def test_the_same_values_in_another_layout_take_no_tape_of_the_first(plays, change):
    (case,) = cases(1)
    other = replace(case, tensors=case.tensors | {"x": change(case.tensors["x"])})
    first, *rest = [infer(each) for each in (case, case, case, other, other, other)]
    for found in rest:
        assert_same_bits(found, first)
    assert plays


@pytest.mark.parametrize(("dtype", "alias"), [(torch.bfloat16, torch.detach), (torch.float32, lambda each: each)])
def test_inputs_that_overlap_while_recording_need_not_later(dtype, alias):
    given = cases(pair=True, dtype=dtype)
    for case in given[:3]:
        case.tensors["gate"] = alias(case.tensors["up"])
    with torch.autocast(KERNEL_DEVICE, torch.bfloat16):
        for found, wanted in zip([infer(each) for each in given], first_calls(infer, given), strict=True):
            assert_same_bits(found, wanted)


class Seen(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.ops = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.ops.append(op)
        return op(*args, **kwargs or {})


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_a_call_that_autograd_a_mode_or_a_tracer_must_see_runs_the_operator(plays):
    (case,) = cases(1)
    for _ in range(3):
        infer(case)
    with Seen() as seen:
        infer(case)
    assert seen.ops == [moe_forward]
    assert case.call(fused_moe, case.leaves()).requires_grad
    traced = torch.jit.trace(lambda x: case.call(fused_moe, case.tensors | {"x": x}), case.tensors["x"])
    assert "moe_forward" in str(traced.graph)


def test_a_config_from_the_environment_counts_at_once(plays, monkeypatch):
    (case,) = cases(1, config=None)
    monkeypatch.setenv(FORWARD.variable, "hopper-16")
    for _ in range(3):
        infer(case)
    assert plays
    monkeypatch.setenv(FORWARD.variable, "nonsense")
    with pytest.raises(ValueError, match="is malformed"):
        infer(case)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 16, 3000])
@pytest.mark.parametrize(
    "layout",
    [{}, LAYOUTS["gpt-oss"], {"ranks": (16, 16)}, {"format": "mxfp4", "ranks": (8, 8)}, {"dtype": torch.float16}],
    ids=["plain", "gpt-oss", "lora", "qlora", "float16"],
)
def test_automatic_configs(plays, tokens, layout):
    given = cases(tokens=tokens, config=None, width=256, inner=128, experts=16, **layout)
    assert_replays(lambda case: train(case) | {"inferred": infer(case)["out"]}, given, plays, each_call=3)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["16x128", "portable"])
@pytest.mark.parametrize("layout", [LAYOUTS["gpt-oss"], {"ranks": (16, 16)}, {"format": "nf4"}], ids=str)
def test_tritons_kernels(plays, name, layout):
    given = cases(tokens=600, config=MoEConfig(FORWARD.configs[name], BACKWARD.configs[name]), **layout)
    assert_replays(train, given, plays, each_call=2)


@pytest.mark.gpu
def test_threads_on_streams_of_their_own_share_a_tape():
    given = cases(8, config=None)

    def repeat(case, wanted):
        with torch.cuda.stream(torch.cuda.Stream()):
            return all(map(partial(torch.equal, wanted["out"]), [infer(case)["out"] for _ in range(300)]))

    expected = first_calls(infer, given)
    torch.cuda.synchronize()
    with ThreadPoolExecutor(len(given)) as threads:
        assert all(threads.map(repeat, given, expected))
