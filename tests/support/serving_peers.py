"""Stand-ins for the functions of vLLM, DeepGEMM, Humming and triton_kernels that the benchmark calls.

Each is plain PyTorch, takes the real one's arguments by their names, and notes every call, so that it can be held to
the real source.
"""

import inspect
import json
import sys
from contextlib import nullcontext
from functools import wraps
from types import ModuleType, SimpleNamespace

import torch
import torch.nn.functional as F

from sparsemesh import QuantizedWeight
from sparsemesh.moe import reference

LAYERS = "vllm.model_executor.layers"
MODULES, CALLS = {}, set()
"""A call is the module, the function, the names of its positional arguments, and its keywords."""


def _module(name):
    module = MODULES.setdefault(name, ModuleType(name))
    module.__file__ = __file__
    return module


def _noting(module, name, function):
    @wraps(function)
    def noted(*args, **kwargs):
        CALLS.add((module, name, tuple(inspect.signature(function).parameters)[: len(args)], tuple(kwargs)))
        return function(*args, **kwargs)

    return noted


def part_of(module):
    def register(function):
        setattr(_module(module), function.__name__, _noting(module, function.__name__, function))

    return register


def _plain(data, scales, format):
    return QuantizedWeight(data, scales, format).dequantize(torch.float32)


def _grouped(rows, matrices, experts):
    return torch.einsum("rk,rnk->rn", rows.float(), matrices[experts.long()]).bfloat16()


def _swiglu(gate, up):
    return F.silu(gate) * up


# Marlin. Its stand-in for repacking is a transpose, so that weights which skipped it do not fit.
_MARLIN, _UTILS = f"{LAYERS}.fused_moe.experts.marlin_moe", f"{LAYERS}.quantization.utils"
_module(_MARLIN).scalar_types = SimpleNamespace(
    float4_e2m1f=SimpleNamespace(id="mxfp4"), uint4b8=SimpleNamespace(id="int4")
)
_module(_MARLIN).ops = SimpleNamespace(moe_sum=lambda rows, out: torch.sum(rows, 1, out=out))


@part_of(f"{_UTILS}.marlin_utils_fp4")
def prepare_moe_mxfp4_layer_for_marlin(layer, w13, w2, w13_scale, w2_scale, w13_bias, w2_bias):
    return w13.mT, w2.mT, w13_scale.mT, w2_scale.mT, w13_bias, w2_bias


@part_of(f"{_UTILS}.marlin_utils_fp4")
def _repack_marlin_experts(weight, size_n, size_k, perm, is_a_8bit):
    assert weight.shape[1:] == (size_n, size_k // 8)
    return weight.mT


@part_of(f"{_UTILS}.marlin_utils")
def marlin_moe_permute_scales(s, size_k, size_n, group_size):
    assert s.shape[1:] == (size_k // group_size, size_n)
    return s


@part_of(f"{_UTILS}.marlin_utils")
def marlin_make_workspace_new(device, max_blocks_per_sm):
    return torch.zeros(max_blocks_per_sm)


@part_of(_MARLIN)
def fused_marlin_moe(
    hidden_states, w1, w2, bias1, bias2, w1_scale, w2_scale, topk_weights, topk_ids, quant_type_id, moe_sum, workspace
):
    matrices = (_plain(data.mT, scales.mT, quant_type_id) for data, scales in ((w1, w1_scale), (w2, w2_scale)))
    out = reference.fused_moe(hidden_states.float(), topk_ids, topk_weights, *matrices).bfloat16()
    return moe_sum(out[:, None], torch.empty_like(out), topk_ids, None)


PACKAGE, FORCED = SimpleNamespace(forced=None), []


@part_of(f"{LAYERS}.fused_moe.fused_moe")
def fused_experts_impl(
    hidden_states, w1, w2, topk_weights, topk_ids, use_fp8_w8a8=False, w1_scale=None, w2_scale=None, block_shape=None
):
    FORCED.append(PACKAGE.forced)
    matrices = (_plain(w1, w1_scale, "fp8"), _plain(w2, w2_scale, "fp8")) if use_fp8_w8a8 else (w1.float(), w2.float())
    return reference.fused_moe(hidden_states.float(), topk_ids, topk_weights, *matrices).bfloat16()


# DeepGEMM. Its stand-in for rounding only scales, and a row of padding comes first.
_PERMUTES, _WRAPPER = f"{LAYERS}.fused_moe.deep_gemm_utils", "vllm.utils.deep_gemm"


def _scaled(rows, group_size):
    groups = rows.float().unflatten(1, (-1, group_size))
    scales = groups.abs().amax(2)
    return (groups / scales[..., None]).flatten(1), scales


@part_of(f"{_UTILS}.fp8_utils")
def per_token_group_quant_fp8(x, group_size):
    return _scaled(x, group_size)


@part_of(f"{_UTILS}.fp8_utils")
def silu_mul_per_token_group_quant_fp8_colmajor(input, use_ue8m0):
    return _scaled(_swiglu(*input.chunk(2, 1)), 128)


@part_of(_PERMUTES)
def deepgemm_moe_permute(aq, aq_scale, topk_ids, local_num_experts, expert_map, expert_tokens_meta):
    owners, slots = topk_ids.flatten().sort()
    tokens, row_of_slot = F.pad(slots // topk_ids.shape[1], (1, 0)), 1 + slots.argsort().view(topk_ids.shape)
    return aq[tokens], aq_scale[tokens], F.pad(owners, (1, 0), value=-1), row_of_slot, 128


@part_of(_WRAPPER)
def mk_alignment_scope(value):
    return nullcontext()


def _grouped_fp8(a, b, d, grouped_layout):
    d.copy_(_grouped(a[0] * a[1].repeat_interleave(128, 1), _plain(*b, "fp8"), grouped_layout))


_module(_WRAPPER).m_grouped_fp8_gemm_nt_contiguous = _grouped_fp8  # The real one is compiled, and has no signature.


@part_of(_PERMUTES)
def ep_gather(input_tensor, recv_topk_ids, recv_topk_weight, input_index, expert_map, output_tensor):
    width = input_tensor.shape[1]
    assert width % 1024 == 0 or width.bit_count() == 1
    output_tensor.copy_((input_tensor[input_index] * recv_topk_weight[..., None]).sum(1))


# OpenAI's.
_OGS = "triton_kernels.matmul_ogs"


@part_of(f"{_UTILS}.mxfp4_utils")
def _swizzle_mxfp4(quant_tensor, scale):
    return quant_tensor, "flex", scale


@part_of(f"{LAYERS}.fused_moe.experts.gpt_oss_triton_kernels_moe")
def make_routing_data(topk_ids, topk_weights, num_local_experts):
    return SimpleNamespace(ids=topk_ids, gate_scal=topk_weights.flatten()), "gather", "scatter"


@part_of(_OGS)
def PrecisionConfig(weight_scale, flex_ctx):  # noqa: N802
    return weight_scale


@part_of(_OGS)
def FlexCtx(rhs_data):  # noqa: N802
    return rhs_data


@part_of(_OGS)
def FnSpecs(name, fn, fn_arg_names):  # noqa: N802
    assert list(fn_arg_names) == fn.arg_names[1:]


@part_of(_OGS)
def FusedActivation(specs, fn_args, reduction_n):  # noqa: N802
    return lambda pairs: _swiglu(*pairs.unflatten(1, (-1, reduction_n)).unbind(2))


@part_of(_OGS)
def matmul_ogs(
    x, w, bias, routing_data, precision_config, gather_indx=None, scatter_indx=None, gammas=None, fused_activation=None
):
    ids = routing_data.ids
    rows = x.repeat_interleave(ids.shape[1], 0) if gather_indx == "gather" else x
    out = _grouped(rows, _plain(w, precision_config, "mxfp4"), ids.flatten())
    if scatter_indx == "scatter":
        return (out * gammas[:, None]).view(*ids.shape, -1).sum(1).bfloat16()
    return fused_activation(out)


# Humming. Its two GEMMs have tiles of different heights.
_FORMATS = {
    "float8e4m3": ("fp8", torch.float8_e4m3fn),
    "float4e2m1": ("mxfp4", torch.uint8),
    "uint4": ("int4", torch.int32),
}
ACTIVATIONS = set()
"""Of each GEMM: the format, the mode, and in FP8 the columns that share a scale and whether those are transposed."""


@part_of("humming.layer")
def HummingLayer(  # noqa: N802
    shape_n, shape_k, weight_config, input_config, pad_n_to_multiple, pad_k_to_multiple, num_experts, torch_dtype
):
    (format, dtype), state = _FORMATS[weight_config["dtype"]], {}

    def forward(
        inputs, input_scale, valid_shape_m, compute_config, tuning_config, top_k=1, sorted_ids=None, expert_ids=None,
        num_tokens_padded=None, expert_layout=None,
    ):  # fmt: skip
        compute = json.loads(compute_config)
        is_transposed = compute["use_m_major_input_scale"]
        assert input_scale == (input_config and (input_config["group_size"], is_transposed))
        assert json.loads(tuning_config)["use_tma_as"] == is_transposed
        ACTIVATIONS.add((format, compute["gemm_type"], input_scale))
        if compute["gemm_type"] == "indexed":
            assert num_tokens_padded == json.loads(tuning_config)["block_shape"][0]
            return _grouped(inputs[sorted_ids // top_k], state["plain"], expert_ids)
        return _grouped(inputs, state["plain"], torch.repeat_interleave(expert_layout.diff()))

    def transform():
        weight = QuantizedWeight(state["weight"].view(dtype), state["weight_scale"], format)
        assert weight.shape == (num_experts, shape_n, shape_k)
        if format == "int4":
            assert {
                code for byte in weight.data.view(torch.uint8).unique().tolist() for code in divmod(byte, 16)
            } == set(range(1, 16))
        assert weight.block == (weight_config.get("group_size_n", 1), weight_config["group_size"])
        state["plain"] = weight.dequantize(torch.float32)

    layer = _noting("humming.layer", "HummingLayer.forward", forward)
    layer.locks, layer.load_state_dict, layer.transform = None, state.update, transform
    layer.humming_config = SimpleNamespace(height=shape_k, inputs=input_config)
    return layer


@part_of("humming.tune")
def get_heuristics_config(layer_config, shape_m, gemm_type, use_m_major_input_scale):
    return {"block_shape": [layer_config.height + shape_m], "use_tma_as": use_m_major_input_scale}


@part_of("humming.forward")
def may_process_input(
    config, inputs, m_major_scale, activation_type=None, activation_impl=None, layout=None, scatter_idx=None
):
    if layout == "scatter":
        inputs = inputs[scatter_idx.flatten().argsort() // scatter_idx.shape[1]]
    inputs = _swiglu(*inputs.chunk(2, 1)) if activation_type == "binary_split" else inputs
    scales = config.inputs and (config.inputs["group_size"], m_major_scale)
    return (inputs, scales, None) if scales and scales[0] else (inputs, None, scales)


@part_of(f"{LAYERS}.fused_moe.moe_align_block_size")
def moe_align_block_size(topk_ids, block_size, num_experts):
    return torch.arange(topk_ids.numel()), topk_ids.flatten(), block_size


@part_of(f"{LAYERS}.fused_moe.moe_fused_mul_sum")
def moe_fused_mul_sum(inputs, topk_weights):
    return (inputs * topk_weights[..., None]).sum(1).bfloat16()


@part_of(f"{LAYERS}.fused_moe.moe_permute_unpermute")
def moe_permute(hidden_states, a1q_scale, topk_ids, n_expert):
    ordered, slots = topk_ids.flatten().sort()
    return None, None, torch.searchsorted(ordered, torch.arange(n_expert + 1)), slots.argsort(), slots


@part_of(f"{LAYERS}.fused_moe.moe_permute_unpermute")
def moe_unpermute(out, permuted_hidden_states, topk_weights, inv_permuted_idx, expert_first_token_offset):
    out.copy_((permuted_hidden_states[inv_permuted_idx.view(topk_weights.shape)] * topk_weights[..., None]).sum(1))


def install(monkeypatch):
    for name, module in MODULES.items():
        monkeypatch.setitem(sys.modules, name, module)
    for user in ("vllm_layers", "vllm_triton"):
        monkeypatch.setattr(f"sparsemesh.tools.moe.quantized.peers.{user}.fused_moe_package", lambda: PACKAGE)
