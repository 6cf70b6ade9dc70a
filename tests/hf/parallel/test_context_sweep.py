"""Every causal family of transformers is refused context parallelism, or gets one device's loss and gradients.

The ranks are processes on gloo, since the simulator, which times every op, takes several times as long.
"""

import re
from datetime import timedelta

import family_table
import pytest
import torch.distributed as dist
from adapted import adapt
from context_steps import IS_OLD, TOLERANCE, across, batches, for_training, largest_error, on_one_device
from families import CannotBuild, causal_families, skeleton, tiny
from forked import needs_fork, torchrun
from torch.distributed.device_mesh import init_device_mesh

from sparsemesh.hf import parallelize
from sparsemesh.hf.parallel.context.families import FAMILIES, SINCE, SPARSE_FAMILIES, VISION_FAMILIES
from sparsemesh.hf.parallel.context.models import check_context

pytestmark = [needs_fork, pytest.mark.usefixtures("plain_cpu")]
RANKS = 2
MULTI_AXIS = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
SETTINGS = {
    **{family: {"is_decoder": True} for family in ("bert", "bert-generation", "electra", "ernie", "roc_bert")},
    **{family: {"attn_logit_softcapping": None} for family in ("gemma2", "vaultgemma")},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"], "position_embedding_type": "rope"},
    **{family: {"rope_parameters": MULTI_AXIS} for family in ("qwen2_vl", "qwen2_5_vl", "glm4v")},
    "dory": {"initializer_range": 1.0},  # It divides scales by this, and at 0.02 float32 is too coarse.
}
"""For listed families whose default config is refused, or ill-conditioned."""


def _rope(kind, **parameters):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 1e4, "factor": 4.0, **parameters}}


WINDOW = {"sliding_window": 5}
SOME_WINDOWS = WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}
SHORT = {"original_max_position_embeddings": 16}
SWITCHES = [
    ("llama", _rope("linear")),
    ("llama", _rope("llama3", low_freq_factor=1.0, high_freq_factor=4.0, **SHORT)),
    ("deepseek_v3", _rope("yarn", mscale=1.0, mscale_all_dim=0.5, **SHORT)),
    ("gpt2", {"scale_attn_by_inverse_layer_idx": True, "reorder_and_upcast_attn": True, "add_cross_attention": True}),
    ("gemma4_text", {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "attention_k_eq_v": True}),
    ("ergo", {"global_attention_scale": 0.5}),
    *((family, WINDOW) for family in ("ministral3", "mixtral", "phi3", "phimoe", "starcoder2")),
    *((family, SOME_WINDOWS) for family in ("dots1", "laguna", "mellum")),
    *((family, SOME_WINDOWS | {"use_sliding_window": True}) for family in ("qwen2", "qwen2_moe", "qwen3", "smollm3")),
    *((family, WINDOW) for family in ("flint", "gpt_oss", "granitemoe_swa", "lara_mini", "mimo_v2_flash")),
    ("qwen3_moe", WINDOW | {"use_sliding_window": True}),
]
"""What bears on positions or on attention, and is off by default."""


def _prepare(family, settings):
    """The model and one device's results. One that will be refused needs no weights."""
    model = skeleton(family, **{"causal": True} | settings)
    try:
        check_context(model)
    except ValueError:
        return model, None
    model = for_training(tiny(family, **{"causal": True} | settings))
    return model, on_one_device(model)


def _judge(model, expected, mesh):
    try:
        parallelize(model, mesh)
    except ValueError as error:
        return f"refused: {error}"
    for kind, (batch, _) in batches(model).items():
        try:
            found = across(model, batch, mesh)
        except Exception as error:
            return f"failed on a {kind} batch: {error!r}"
        error, name = largest_error(found, expected[kind])
        if error > TOLERANCE:
            return f"wrong on a {kind} batch: {name} is off by {error:.2g}"
    return "right"


def _sweep(cases):
    """From each case's family and settings to its verdict."""
    verdicts, prepared = {}, {}
    for name, case in cases.items():
        try:
            prepared[name] = _prepare(*case)
        except CannotBuild as error:
            verdicts[name] = f"unbuilt: {error}"
    return verdicts | _on_gloo(prepared)


def _on_gloo(prepared):
    def program():
        dist.init_process_group("gloo", timeout=timedelta(seconds=120))
        mesh = init_device_mesh("cpu", (RANKS,), mesh_dim_names=("cp",))
        found = {name: _judge(*each, mesh) for name, each in prepared.items()}
        dist.destroy_process_group()
        return found

    ranks = torchrun(RANKS, program)
    assert ranks[0] == ranks[1]
    return ranks[0]


def _faults(verdicts, listed):
    """A listed family must be right, and any other right or kept out."""
    allowed = {name: ("right",) if name in listed else ("right", "refused", "unbuilt") for name in verdicts}
    return {name: verdict for name, verdict in verdicts.items() if not verdict.startswith(allowed[name])}


def _hold_the_guide(verdicts):
    """Models with sparse attention are patched first, in tests/hf/sparse/test_patch_context.py."""
    rows = set(family_table.expert_rows()) - SPARSE_FAMILIES
    family_table.hold(family_table.CP, {name: verdicts[name] == "right" for name in rows & verdicts.keys()})


@pytest.mark.families
def test_every_causal_family_is_right_or_refused():
    verdicts = _sweep({family: (family, SETTINGS.get(family, {})) for family in causal_families()})
    for outcome in ("right", "refused", "unbuilt"):
        names = [name for name, verdict in verdicts.items() if verdict.startswith(outcome)]
        print(f"{len(names)} {outcome}:", *names)
    assert not _faults(verdicts, FAMILIES - {"codegen", "gptj", *SINCE} if IS_OLD else FAMILIES)
    assert IS_OLD or verdicts.keys() >= FAMILIES
    _hold_the_guide(verdicts)


@pytest.mark.families
@pytest.mark.newest_only
def test_every_other_family_with_experts_is_refused():
    others = set(family_table.expert_rows()) - set(causal_families()) - VISION_FAMILIES
    verdicts = _sweep({family: (family, {"causal": False}) for family in sorted(others)})
    assert {verdict.partition(":")[0] for verdict in verdicts.values()} == {"refused"}
    _hold_the_guide(verdicts)


@pytest.mark.families
@pytest.mark.parametrize(
    "families",
    [pytest.param(sorted(VISION_FAMILIES - {"qwen3_vl_moe"}), marks=pytest.mark.newest_only), ["qwen3_vl_moe"]],
    ids=["most", "one"],
)
def test_every_listed_vision_language_model_is_right_on_text_and_with_positions_of_several_axes(families):
    cases = {family: (family, SETTINGS.get(family, {}) | {"causal": False}) for family in families}
    verdicts = _sweep(cases)
    assert not _faults(verdicts, cases)
    _hold_the_guide(verdicts)


def test_the_switches_that_are_off_by_default_are_right():
    cases = {f"{family} {settings}": (family, settings) for family, settings in SWITCHES if family in causal_families()}
    assert not _faults(_sweep(cases), cases)


@pytest.mark.newest_only
@pytest.mark.parametrize("family", ["gemma4", "jamba"])
def test_the_plan_gets_past_pefts_wrapper_and_into_a_recomputation(family):
    """One makes its masks above its decoder, and the other hands its mixers no keywords."""
    projections = r"model\.(language_model\.)?layers.*\.(in|o)_proj"
    model = for_training(adapt(tiny(family), target_modules=projections, target_parameters=None))
    model.gradient_checkpointing_enable()
    expected = on_one_device(model)
    assert _on_gloo({family: (model, expected)}) == {family: "right"}


@pytest.mark.newest_only
def test_the_sweep_fails_on_a_wrong_entry(monkeypatch):
    """One is recurrent, one counts positions from 2, one keeps the plan from its attention, and one has chunks."""
    cases = {"xlstm": {}, "roberta": {"is_decoder": True}, "stablelm": {}, "llama4_text": {}, "llama": {}}
    monkeypatch.setattr("sparsemesh.hf.parallel.context.models.FAMILIES", frozenset(cases))
    faults = _faults(_sweep({family: (family, settings) for family, settings in cases.items()}), cases)
    outcomes = {family: re.match(r"\w+", verdict)[0] for family, verdict in faults.items()}
    assert outcomes == {"xlstm": "wrong", "roberta": "wrong", "stablelm": "failed", "llama4_text": "refused"}
