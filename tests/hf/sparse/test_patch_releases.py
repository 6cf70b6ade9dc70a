"""`patch` under a release of transformers that is newer than any tested, played by planting changes in this one."""

import sys
from functools import wraps

import pytest
import torch
from sparse_models import MODELS, build
from transformers import DynamicCache, StaticCache
from transformers.models.deepseek_v32 import modeling_deepseek_v32 as deepseek

from sparsemesh.hf import patch
from sparsemesh.hf.sparse import patching
from sparsemesh.hf.sparse.families import SINCE
from sparsemesh.hf.sparse.indexer import Indexer

pytestmark = pytest.mark.usefixtures("plain_cpu")
REFUSAL = r"patch does not work under transformers .*{}.*; run `pip install --upgrade 'transformers>=5.17,<=5.0'`"
ATTENTION = deepseek.DeepseekV32Attention


@pytest.fixture(autouse=True)
def _untested(monkeypatch):
    monkeypatch.setattr(patching, "NEWEST_TESTED", "5.0")
    monkeypatch.setattr(patching, "OLDEST_TESTED", "5.0")


def is_patched(model):
    return any(isinstance(each, Indexer) for each in model.modules())


@pytest.mark.parametrize("kind", MODELS)
def test_a_release_that_computes_the_same_is_accepted_and_no_random_number_is_spent(kind):
    model = build(kind).bfloat16()
    state = torch.get_rng_state()
    with torch.autocast("cpu"), torch.device("meta"):
        assert is_patched(patch(model))
    assert torch.equal(torch.get_rng_state(), state)


@wraps(ATTENTION.forward)
def with_a_new_setting(self, **named):
    out, weights = with_a_new_setting.__wrapped__(self, **named)
    return out * getattr(self.config, "output_scale", 1), weights


def reorder_only_the_keys(cache, order):
    for layer in cache.layers:
        layer.keys = layer.keys[order]


@pytest.mark.parametrize(("owner", "name", "changed", "cause"), [
    (ATTENTION, "forward", with_a_new_setting, "with no cache"),
    (deepseek, "apply_rotary_pos_emb", lambda q, k, *_, **__: (q, k), "with no cache"),  # Only the indexer calls it.
    (DynamicCache, "reorder_cache", reorder_only_the_keys, "with a DynamicCache"),
    (StaticCache, "reorder_cache", reorder_only_the_keys, "with a StaticCache"),
    (ATTENTION, "forward", lambda self, hidden_states, window: None, "Attention takes window"),
    (deepseek.DeepseekV32Model, "forward", lambda self, input_ids, memory, **_: None, "takes input_ids, memory"),
], ids=["setting", "indexer", "dynamic", "static", "layer's arguments", "model's arguments"])  # fmt: skip
def test_a_release_that_differs_is_refused_and_the_model_left_alone(owner, name, changed, cause, monkeypatch):
    model = build("deepseek_v32", output_scale=1.1)
    monkeypatch.setattr(owner, name, changed)
    with pytest.raises(ImportError, match=REFUSAL.format(cause)):
        patch(model)
    assert not is_patched(model)
    assert type(model.model.layers[0].self_attn) is ATTENTION


def test_a_release_that_lacks_a_name_is_refused(monkeypatch):
    model = build("deepseek_v32")
    monkeypatch.delitem(sys.modules, "sparsemesh.hf.sparse.families.deepseek_v32", raising=False)
    monkeypatch.delattr(deepseek, "DeepseekV32Indexer")
    with pytest.raises(ImportError, match=REFUSAL.format("DeepseekV32Indexer")):
        patch(model)


def test_a_family_that_the_release_lacks_disables_no_other(monkeypatch):
    model = build("glm_moe_dsa")
    for name in [name for name in sys.modules if name.startswith("sparsemesh.hf.sparse.families.")]:
        monkeypatch.delitem(sys.modules, name)
    for kind in SINCE.keys() - {"glm_moe_dsa"}:
        monkeypatch.setitem(sys.modules, f"transformers.models.{kind}", None)
    assert is_patched(patch(model))


def test_a_family_that_is_too_old_keeps_its_attention_and_says_so(monkeypatch):
    monkeypatch.setitem(SINCE, "glm_moe_dsa", "9.0")
    with pytest.warns(RuntimeWarning, match="glm_moe_dsa keeps transformers' own attention.*transformers>=9.0"):
        model = patch(build("glm_moe_dsa"))
    assert not is_patched(model)
    assert model.config._experts_implementation == "sparsemesh"
    with pytest.raises(ValueError, match=r"give each document its own row.*transformers>=9\.0"):
        model(torch.ones(1, 4, dtype=torch.int64), cu_seq_lens_q=torch.tensor([0, 1, 4]))
