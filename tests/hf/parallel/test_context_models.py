"""Which settings and whose classes get context parallelism, and how `verify_context` admits another."""

import copy
import re
from pathlib import Path

import pytest
import torch
import transformers
from families import moe_language_models, skeleton, tiny
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers.models.llama import modeling_llama as llama

import sparsemesh
from sparsemesh.hf import parallelize
from sparsemesh.hf.parallel.context.models import check_context
from sparsemesh.hf.parallel.context.proof import verify_context

pytestmark = pytest.mark.usefixtures("plain_cpu")
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 16}
DYNAMIC = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}


@pytest.fixture(autouse=True)
def _nothing_is_proven(monkeypatch):
    monkeypatch.setattr("sparsemesh.hf.parallel.context.models._proven", {})


def _on_ranks(program, ranks=2, name="cp"):
    def with_mesh():
        return program(init_device_mesh("cpu", (ranks,), mesh_dim_names=(name,)))

    return sparsemesh.simulate(with_mesh, "h100-8", ranks=ranks).returns


class OwnHead(llama.LlamaForCausalLM):
    pass


class OwnDecoder(llama.LlamaModel):
    pass


class OwnLayer(llama.LlamaDecoderLayer):
    pass


class OwnAttention(llama.LlamaAttention):
    pass


class Smearing(llama.LlamaRMSNorm):
    """Its gate starts at zero, so with the weights that it is built with, it would pass."""

    def __init__(self, size):
        super().__init__(size)
        self.gate = nn.Parameter(torch.zeros(size))

    def forward(self, x):
        return super().forward(x) + self.gate * x.cumsum(1)


def _llama(build=skeleton, **classes):
    model = build("llama", num_hidden_layers=1)
    places = {"decoder": model.model, "layer": model.model.layers[0], "attention": model.model.layers[0].self_attn}
    for place, kind in classes.items():
        places[place].__class__ = kind
    return model


@pytest.mark.parametrize(
    ("family", "settings", "reason"),
    [
        ("xlstm", {}, "xlstm models have not been shown.*verify_context"),
        ("roberta", {"is_decoder": True}, "roberta models have not been shown"),
        ("bert", {}, "not causal"),
        ("llama", {"is_causal": False}, "not causal"),
        ("gemma", {"use_bidirectional_attention": True}, "not causal"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "not causal"),
        ("gemma4_text", {"use_bidirectional_attention": "all"}, "not causal"),
        ("gemma2", {}, "capped scores"),
        ("biogpt", {"layerdrop": 0.1}, "layerdrop"),
        ("minimax", {}, "layers of linear_attention"),
        ("zamba", {}, "ZambaMambaMixer is a convolution or a recurrence"),
        ("bamba", {"z_loss_coefficient": 0.1}, "z-loss"),
        ("phimoe", {"rope_parameters": YARN | {"short_mscale": 1.0, "long_mscale": 1.3}}, "yarn RoPE would go by"),
        ("mellum", {"rope_parameters": {"full_attention": DYNAMIC, "sliding_attention": DYNAMIC}}, "dynamic RoPE"),
        ("gemma3", {}, "gemma3 models have not been shown"),
        ("bloom", {}, "AttentionInterface"),
    ],
)
def test_a_model_that_would_be_wrong_is_refused_with_the_cause(family, settings, reason):
    with pytest.raises(ValueError, match=f"cannot use context parallelism, as .*{reason}"):
        check_context(skeleton(family, causal=True, **settings))


@pytest.mark.newest_only
def test_the_reference_counts_the_moe_families_and_names_each_that_is_refused():
    """The sweep shows that those that are taken are right."""
    taken, refused, indexed = set(), set(), set()
    for family, causal in moe_language_models().items():
        model = skeleton(family, causal=causal)
        try:
            check_context(model)
        except ValueError:
            has_indexer = any("Indexer" in type(each).__name__ for each in model.modules())
            (indexed if has_indexer else refused).add(family)
        else:
            taken.add(family)
    page = " ".join((Path(__file__).parents[3] / "docs/reference/mesh.md").read_text().split())
    assert f"{len(taken | refused | indexed)} MoE language models, of which {len(indexed)} have an indexer" in page
    assert f"takes {len(taken)} of the other {len(taken | refused)}" in page
    table = page.partition("| MoE family |")[2].partition("| Refused |")[0]
    assert set(re.findall(r"`(\w+)`", table)) == refused


def test_a_rope_that_a_user_registered_is_refused():
    model = _llama()
    model.config.rope_parameters["rope_type"] = "spiral"
    with pytest.raises(ValueError, match="its spiral RoPE has not been shown"):
        check_context(model)


@pytest.mark.parametrize(
    ("place", "kind"), {"decoder": OwnDecoder, "layer": OwnLayer, "attention": OwnAttention}.items()
)
def test_a_class_from_outside_transformers_is_refused(place, kind):
    with pytest.raises(ValueError, match=f"{kind.__name__}, which has not been shown"):
        check_context(_llama(**{place: kind}))


@pytest.mark.parametrize("part", [lambda: Smearing(32), lambda: nn.GRU(32, 32), lambda: skeleton("qwen2").model.norm])
def test_a_part_that_the_family_does_not_have_is_refused(part):
    model = _llama()
    model.model.norm = part()
    with pytest.raises(ValueError, match="its norm is a"):
        check_context(model)


def test_remote_code_is_not_taken_for_the_class_of_the_same_name():
    remote = type("LlamaModel", (llama.LlamaModel,), {"__module__": "transformers_modules.org.modeling_llama"})
    with pytest.raises(ValueError, match=r"its decoder is a transformers_modules\.org"):
        check_context(_llama(decoder=remote))


def test_a_subclass_of_the_head_a_bare_decoder_and_wrapped_parts_are_accepted():
    peft = pytest.importorskip("peft")
    adapted = _llama(tiny)
    peft.get_peft_model(adapted, peft.LoraConfig(target_modules="all-linear", modules_to_save=["norm"]))
    wrapped = _llama()
    wrapped.model.layers[0] = checkpoint_wrapper(wrapped.model.layers[0])
    models = OwnHead(_llama().config), _llama().model, adapted, wrapped
    (found,) = _on_ranks(lambda mesh: [parallelize(each, mesh).config._attn_implementation for each in models], 1)
    assert found == ["sparsemesh_ring"] * 4


def test_ligers_norms_and_mlps_are_accepted():
    liger = pytest.importorskip("liger_kernel.transformers")
    model = _llama()
    model.model.norm, model.model.layers[0].mlp = liger.LigerRMSNorm(32), liger.LigerSwiGLUMLP(model.config)
    assert _on_ranks(lambda mesh: parallelize(model, mesh).config._attn_implementation, 1) == ["sparsemesh_ring"]


def test_fsdp2s_subclasses_count_as_the_classes_that_they_shard():
    stock, foreign = _llama(tiny), _llama(tiny, layer=OwnLayer)

    def program(mesh):
        for model in (stock, foreign):
            for part in (model.model.layers[0], model.model, model):
                fully_shard(part, mesh=mesh)
        check_context(stock)
        with pytest.raises(ValueError, match="OwnLayer, which has not been shown"):
            check_context(foreign)

    _on_ranks(program, 1)


def test_a_miniature_that_is_right_admits_its_own_classes_and_no_more():
    miniature = _llama(tiny, layer=OwnLayer)
    before = copy.deepcopy(miniature.state_dict())
    first, second = _on_ranks(lambda mesh: verify_context(miniature, mesh, tokens=16))
    assert 0 < first == second < 1e-5
    torch.testing.assert_close(miniature.state_dict(), before, rtol=0, atol=0)
    assert miniature.config._attn_implementation == "eager"
    check_context(_llama(layer=OwnLayer))
    with pytest.raises(ValueError, match="OwnAttention"):
        check_context(_llama(layer=OwnLayer, attention=OwnAttention))
    stretched = _llama(layer=OwnLayer)
    stretched.config.rope_parameters = DYNAMIC
    with pytest.raises(ValueError, match="dynamic RoPE"):
        check_context(stretched)


@pytest.mark.parametrize(
    "build",
    [
        lambda: tiny("qwen3_next", num_hidden_layers=1, layer_types=["full_attention"]),
        lambda: tiny("qwen3_vl_moe_text", num_hidden_layers=1),
    ],
    ids=["with a router's loss", "a bare decoder"],
)
def test_a_family_that_is_not_listed_can_be_admitted(build, monkeypatch):
    for listed in ("FAMILIES", "VISION_FAMILIES"):
        monkeypatch.setattr(f"sparsemesh.hf.parallel.context.models.{listed}", frozenset())
    miniature = build()
    with pytest.raises(ValueError, match="verify_context"):
        check_context(miniature)
    _on_ranks(lambda mesh: verify_context(miniature, mesh, tokens=16))
    check_context(miniature)


def _smeared():
    model = _llama(tiny)
    model.model.norm = Smearing(32)
    return model


def _roberta():
    dropouts = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    return tiny("roberta", causal=True, is_decoder=True, num_hidden_layers=1, **dropouts)


@pytest.mark.parametrize("build", [_smeared, _roberta])
@pytest.mark.newest_only
def test_a_miniature_that_is_wrong_gives_every_rank_the_figure_and_stays_refused(build):
    miniature = build()

    def program(mesh):
        with pytest.raises(ValueError, match=r"wrong under context parallelism: .* a relative error of \d") as caught:
            verify_context(miniature, mesh, tokens=16)
        return str(caught.value)

    assert len(set(_on_ranks(program))) == 1
    with pytest.raises(ValueError, match="not been shown"):
        check_context(miniature)


def test_what_would_prove_nothing_is_refused():
    small, config = _llama(tiny), _llama().config
    cases = {
        "on the meta device": (_llama(), {}),
        "tokens must be at least 8": (small, {"tokens": 7}),
        "set its dropout": (tiny("llama", num_hidden_layers=1, attention_dropout=0.5), {}),
        "dynamic RoPE": (tiny("llama", rope_parameters=DYNAMIC), {}),
        "fewer and narrower layers": (transformers.LlamaForCausalLM(config), {}),
    }
    cases["fewer and narrower layers"][0].lm_head.weight = nn.Parameter(torch.zeros(()).expand(2**14, 2**14))

    def program(mesh):
        for message, (miniature, options) in cases.items():
            with pytest.raises(ValueError, match=message):
                verify_context(miniature, mesh, **options)
        with pytest.raises(TypeError, match="must be a transformers model"):
            verify_context(nn.Linear(1, 1), mesh)

    def without_cp_ranks(mesh):
        with pytest.raises(ValueError, match="'cp' of two ranks or more"):
            verify_context(small, mesh)

    _on_ranks(program)
    _on_ranks(without_cp_ranks, 1)
    _on_ranks(without_cp_ranks, 2, "dp")
