"""`quantize_index`, and `index_scores` and `select_keys` on what it gives."""

import pytest
import torch
from moe_cases import KERNEL_DEVICE
from sparse_cases import in_pages, normal

from sparsemesh import index_scores, quantize_index, select_keys, select_pools
from sparsemesh.core.devices import TYPICAL_GPUS
from sparsemesh.sparse import operators, reference
from sparsemesh.sparse.backends.triton import scoring
from sparsemesh.sparse.configs import ScoreShape
from sparsemesh.sparse.menu import SCORE
from sparsemesh.tools.check.accuracy import inaccuracy
from sparsemesh.tools.sparse.truth import FP8_SUM_ULPS

E4M3 = torch.float8_e4m3fn


def call(batch, queries, heads, dim, keys, device="cpu", page=None):
    """The rows differ in size, so their scales do. Both scales have strides."""
    q, keys = (
        normal(*shape, dim, device=device) * normal(*shape, 1, device=device).exp()
        for shape in ((batch, queries, heads), (batch, keys))
    )
    keys, table = in_pages(keys, page) if page else (keys, None)
    (q, q_scales), (keys, key_scales) = quantize_index(q), quantize_index(keys)
    scales = {"q_scales": q_scales.mT.contiguous().mT, "key_scales": key_scales.mT.contiguous().mT}
    return {"q": q, "keys": keys, "weights": normal(batch, queries, heads, device=device), "page_table": table} | scales


def dequantized(given):
    rest = {name: each for name, each in given.items() if not name.endswith("_scales")}
    pairs = ("q", "q_scales"), ("keys", "key_scales")
    return rest | {name: given[name].double() * given[scales][..., None] for name, scales in pairs}


def test_the_rounding_is_deepseeks(monkeypatch):
    monkeypatch.setattr(operators, "_ROUNDED_AT_ONCE", 5 * 128)
    x = (normal(3, 4, 128) * normal(3, 4, 1).exp()).bfloat16().transpose(0, 1).requires_grad_()
    codes, scales = quantize_index(x)
    expected = (x.float().abs().amax(2) / 448).log2().ceil().exp2()
    assert (torch.equal(scales, expected), codes.dtype, scales.requires_grad) == (True, E4M3, False)
    assert torch.equal(codes.float(), (x / expected[..., None]).to(E4M3).float())

    codes, scales = quantize_index(torch.tensor([[0, 0], [1, torch.inf], [torch.nan, 1], [448, -1]]))
    assert (codes.float().tolist(), scales.isnan().tolist()) == ([[0, 0]] * 3 + [[448, -1]], [False, True, True, False])


@pytest.mark.parametrize(("dim", "block"), [(128, 128), (12, 4), (3, 1)])
def test_the_rotation_is_hadamards(dim, block):
    matrix, x = torch.ones(1, 1).double(), normal(5, dim).double()
    while len(matrix) < block:
        matrix = torch.kron(torch.tensor([[1, 1], [1, -1]]).double() / 2**0.5, matrix)
    expected = quantize_index(x @ torch.block_diag(*[matrix] * (dim // block)))
    for found, wanted in zip(quantize_index(x, hadamard=True), expected, strict=True):
        assert torch.equal(found.float(), wanted.float())


@pytest.mark.parametrize(("sizes", "page", "pool"), [((1, 3, 64, 128, 140), None, 1), ((2, 2, 3, 14, 48), 12, 3)])
def test_scores_are_those_of_the_dequantized_values(device, sizes, page, pool):
    given = call(*sizes, device, page) | {"first_pos": 130, "pool": pool}
    if page:
        given["page_table"][0, 1] = -1
    with torch.autocast(given["q"].device.type):
        found = index_scores(**given)
    plain, truth = reference.index_scores(**given), reference.index_scores(**dequantized(given))
    assert (found.dtype, torch.equal(found.isneginf(), truth.isneginf())) == (torch.float32, True)
    shown = (each.nan_to_num(torch.nan, neginf=0) for each in (found, plain, truth))
    assert inaccuracy("scores", *shown, ulps=FP8_SUM_ULPS if found.is_cuda else 4) is None
    assert inaccuracy("scores", plain.nan_to_num(neginf=0), *[truth.nan_to_num(neginf=0)] * 2, ulps=4) is None


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("has_fp8", [True, False])
def test_every_code_is_multiplied_exactly_with_and_without_fp8_units(monkeypatch, has_fp8):
    if not has_fp8:
        monkeypatch.setattr(scoring, "has_fp8_mma", lambda gpu: False)
    codes = torch.arange(256, device=KERNEL_DEVICE).to(torch.uint8).view(E4M3)
    q, ones = codes.float().new_tensor([1, -1]).to(E4M3).view(1, 2, 1, 1), torch.ones_like(codes.float())[None]
    by_head, expected = ones[:, :2, None], (q.float().view(2, 1) * codes.float()).relu()
    found = index_scores(q, codes.view(1, -1, 1), by_head, first_pos=256, q_scales=by_head, key_scales=ones)[0]
    # The interpreter's own FP8 has no NaN.
    wanted = ~expected.isnan() if has_fp8 and not found.is_cuda else slice(None)
    torch.testing.assert_close(found[wanted], expected[wanted], rtol=0, atol=0, equal_nan=True)


def test_a_scale_of_nan_shows_only_where_it_is_seen(device):
    given = call(1, 3, 4, 16, 20, device)
    given["key_scales"][0, 12:] = given["key_scales"][0, 3] = given["q_scales"][0, 2, 1] = torch.nan
    scores = index_scores(**given, first_pos=9)[0]
    assert (scores.isnan().sum(1).tolist(), scores.isneginf().sum(1).tolist()) == ([1, 1, 12], [10, 9, 8])


@pytest.mark.parametrize("page", [None, 4])
def test_selecting_in_chunks_is_selecting_from_all_scores(plain_cpu, monkeypatch, page):
    given, options = call(2, 9, 32, 8, 24, page=page), {"first_pos": 20, "pool": 2}
    expected = select_pools(reference.index_scores(**dequantized(given), **options).float(), 5, **options)
    for budget in (2**20, 4 * 24 * 4):
        monkeypatch.setattr(operators, "SCORES_AT_ONCE", budget)
        monkeypatch.setattr("sparsemesh.sparse.backends.torch._BUDGET", budget)
        assert torch.equal(select_keys(**given, select_k=5, **options), expected)


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"q_scales": None}, TypeError, "q_scales is missing"),
        ({"key_scales": None}, TypeError, "key_scales is missing"),
        ({"q_scales": None, "key_scales": None}, TypeError, "q_scales is missing"),
        ({"q": normal(1, 2, 4, 8)}, TypeError, "q must be torch.float8_e4m3fn, got torch.float16: .*quantize_index"),
        ({"keys": normal(1, 6, 8).to(torch.float8_e5m2)}, TypeError, "keys must be torch.float8_e4m3fn"),
        ({"q": normal(1, 2, 4, 8), "keys": normal(1, 6, 8)}, TypeError, "otherwise give no scales"),
        ({"q_scales": normal(1, 2, 4)}, TypeError, "q_scales must be float32"),
        ({"q_scales": 1.0}, TypeError, "q_scales must be a torch.Tensor"),
        ({"key_scales": torch.ones(1, 6, 1)}, ValueError, r"key_scales must be \[batch=1, tokens=6\]"),
        ({"key_scales": torch.ones(1, 6, device="meta")}, ValueError, "key_scales is on meta"),
    ],
)
def test_half_given_arguments_are_named(changes, error, words):
    with pytest.raises(error, match=words):
        select_keys(**call(1, 2, 4, 8, 6) | changes, select_k=2, first_pos=4)


def test_what_cannot_be_quantized_is_named():
    with pytest.raises(TypeError, match="x must be bfloat16"):
        quantize_index(torch.ones(2, 4).to(E4M3))
    with pytest.raises(ValueError, match="at least one column"):
        quantize_index(torch.ones(2, 0))


def test_no_row_of_16_bits_answers_for_fp8():
    choice = SCORE.choose(ScoreShape(1, 4096, 2**15, 64, 128, 1), TYPICAL_GPUS["sm_90"])
    assert (choice.name, choice.row) == ("hopper-4", None)
