"""Where float32 cannot tell a fault from a tie or from rounding, a patched model is held to stock in float64."""

import pytest
import torch
from sparse_models import GROUPED_MODELS, N_GRAMS, batch, needs, outputs, pair
from torch.overrides import TorchFunctionMode

from sparsemesh.hf.sparse.releases import SPARSE

pytestmark = [pytest.mark.newest_only, pytest.mark.usefixtures("plain_cpu")]


class Float64(TorchFunctionMode):
    """Models in float64 still take norms, softmaxes and scores in float32."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        def widened(each):
            return torch.float64 if each is torch.float32 else each

        function = torch.Tensor.double if function is torch.Tensor.float else function
        return function(*map(widened, args), **{name: widened(each) for name, each in (kwargs or {}).items()})


class TiesTo(TorchFunctionMode):
    """`topk` promises no order among equal scores. This gives it one."""

    def __init__(self, end):
        super().__init__()
        self.slope = {"first": -1e-13, "last": 1e-13}[end]

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.Tensor.topk:
            args = args[0] + self.slope * torch.arange(args[0].shape[-1]), *args[1:]
        return function(*args, **kwargs or {})


def distance(found, expected):
    return (found - expected).abs().max() / (expected.abs().max() + 1e-3)


@pytest.mark.parametrize("kind", [needs("mistral_large4")])
@pytest.mark.parametrize("options", [{}, {"num_beams": 3}, {"cache_implementation": "static"}], ids=str)
def test_repeats_of_a_token_tie_in_a_first_layer_without_positions_and_the_first_is_taken(kind, options):
    """To that layer they are all the same. The next one has a rotary part, and shares its selection."""
    layers = {"no_rope_layers": [0, 1, 0, 1, 0], "kv_source_layers": [0, 1, 0, 1, 0]}
    layers["indexer_types"] = ["full", "shared", "full", "shared", "full"]
    stock, ours = (each.double() for each in pair(kind, index_topk=5, **layers))
    ids, mask = batch((0, 3), length=22)
    options = options | {"max_new_tokens": 5, "output_logits": True, "return_dict_in_generate": True}

    def logits(model):
        with Float64():
            return torch.stack(model.generate(ids % 7 + 2, attention_mask=mask, suppress_tokens=[0], **options).logits)

    found = logits(ours)
    with TiesTo("first"):
        assert distance(found, logits(stock)) < 1e-9
    with TiesTo("last"):
        assert distance(found, logits(stock)) > 1e-3


@pytest.mark.parametrize("kind", [kind for kind in GROUPED_MODELS if kind.startswith("qwen")])
@pytest.mark.parametrize("pool", [1, 5])
def test_qwens_gradients_where_they_are_zero_or_pass_through_a_root(kind, pool):
    """With one key to attend to, queries and keys have no gradient. The n-grams' gate is a root, steep near zero."""
    settings = {"num_hidden_layers": 3, "layer_types": [SPARSE, "linear_attention", SPARSE]}
    settings |= {} if kind == "qwen4" else N_GRAMS | {"ple_layer_ids": [2]}
    models = pair(kind, indexer_compress_ratio=pool, indexer_budget=pool, **settings)
    with Float64():
        expected, found = (outputs(each.double(), *batch(left=(0, 3))) for each in models)
    assert found.keys() == expected.keys()
    assert [name for name, each in expected.items() if not distance(found[name], each) < 1e-8] == []
    assert (found["model.layers.0.self_attn.k_proj.weight"].abs().max() < 1e-10) == (pool == 1)
