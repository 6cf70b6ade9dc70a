"""`from_pretrained` for a model whose experts stay quantized. The private names of its quantizers stay here.

transformers' own quantizers swap the experts for classes of their own, need a GPU and kernels from the hub, and mostly
cannot train. So a model that asks for us gets this one instead. It keeps the quantized tensors from transformers'
loader, which then sees an ordinary checkpoint. It leaves with the loading: the model is an ordinary one too.
"""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from functools import partial, wraps
from typing import Any

import torch
import transformers
from packaging.version import Version
from safetensors import safe_open
from torch import Tensor, nn
from transformers import modeling_utils
from transformers.integrations.accelerate import get_device, offload_weight
from transformers.quantizers.base import HfQuantizer
from transformers.utils import logging

from sparsemesh.hf.experts.bypass import guard
from sparsemesh.hf.experts.packed import SCALES, as_held, pack
from sparsemesh.hf.quantized import dense, dequantizing, matrices
from sparsemesh.hf.quantized.choice import choose
from sparsemesh.hf.quantized.plan import PLAN, Plan, attach, make_plan
from sparsemesh.hf.quantized.routes import Route
from sparsemesh.hf.quantized.schemes import Scheme, method_of
from sparsemesh.hf.quantized.stored import Checkpoint, Header

Reader = Callable[[Sequence[int], Any], dict[str, Tensor]]
"""Gives some experts of a matrix on a device, by the names of its two parameters."""

_DTYPES = {
    "F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2, "F8_E8M0": torch.float8_e8m0fnu,
    "I64": torch.int64, "I32": torch.int32, "I8": torch.int8, "U8": torch.uint8,
}  # fmt: skip


class Quantizer(HfQuantizer):
    """One loading.

    Attributes:
        divert: If it is set, it is given the name and the reader of each packed matrix, and the model gets neither.
    """

    def __init__(self, scheme: Scheme) -> None:
        mixin: Any = _Settings(scheme.method)
        super().__init__(mixin)
        self.scheme = scheme
        self.divert: Callable[[str, Reader], None] | None = None
        self._model: Any = None
        self._routes: dict[str, Route] | None = None

    def is_serializable(self) -> bool:
        """Saving is done without a quantizer."""
        return True

    @property
    def is_trainable(self) -> bool:
        """All but the packed matrices."""
        return True

    def preprocess_model(self, model: Any, dtype: Any = None, **named: Any) -> None:
        """The model is on the meta device, and its files are fetched."""
        if not (files := named.get("checkpoint_files")):
            raise ValueError("quantized experts are read from files, and not from state_dict; save it to a folder")
        self._model, self._checkpoint = model, Checkpoint(self.scheme, dict(_headers(files)))

    def update_weight_conversions(self, weight_conversions: Any, *_: Any, **__: Any) -> Any:
        """Pack the model. This is the first to know the renamings, and comes before `device_map` is worked out."""
        if (model := self._model) is not None:
            self._model = None
            plan, self._routes = make_plan(model, weight_conversions, self._checkpoint)
            for matrix in plan.matrices:
                path, _, name = matrix.name.rpartition(".")  # type: ignore[assignment]
                pack(model.get_submodule(path), name, matrix.packing, *matrix.empty(matrix.grid[0], "meta"))
                guard(model.get_submodule(path))
            attach(model, plan)
        return weight_conversions

    def postprocess_model(self, model: Any, **named: Any) -> None:
        """With a quantizer, `save_pretrained` would ignore a `state_dict`, and Trainer refuse to train attention."""
        del model.hf_quantizer

    def load(self, stock: Any, model: Any, state: dict[str, Any], settings: Any, offloaded: Any) -> Any:
        """In the place of `stock`, which is transformers' loader."""
        plain, (routes, self._routes) = dataclasses.replace(settings, hf_quantizer=None), (self._routes, None)
        if routes is None:  # An adapter follows the weights, with the same settings.
            return stock(model, state, plain, offloaded)
        plan: Plan = getattr(model, PLAN)
        plain = dataclasses.replace(plain, dtype_plan=_dtype_plan(model, settings))
        places = settings.device_map or {"": "cpu"}
        rest = _without_packed(plan, routes, state, is_empty={str(each) for each in places.values()} == {"meta"})
        _forget(offloaded, {key for each in plan.dense for key in each.keys} | (state.keys() - rest.keys()))
        report, offloaded = stock(model, rest, plain, offloaded)

        def convert(name: str) -> Tensor:
            whole = routes[name].convert(name, model, state)
            return whole.mT if model.get_submodule(name.rpartition(".")[0]).is_transposed else whole

        for matrix in logging.tqdm(plan.matrices, desc="Loading experts"):
            read = partial(matrices.read, matrix, plan.checkpoint, state, convert)
            if self.divert:
                self.divert(matrix.name, read)
            else:
                device = get_device(places, matrix.name, valid_torch_device=True)
                for name, tensor in read(range(matrix.grid[0]), device).items():
                    if get_device(places, name) == "disk":
                        offloaded = offload_weight(tensor, name, settings.disk_offload_folder, offloaded)
                    else:
                        path, _, leaf = name.rpartition(".")
                        setattr(model.get_submodule(path), leaf, nn.Parameter(tensor, requires_grad=False))
            for name in (matrix.name, matrix.name + SCALES):
                model.get_parameter(name)._is_hf_initialized = True
                report.missing_keys.discard(name)
        return report, offloaded


@dataclasses.dataclass
class _Settings:
    """All that transformers reads of a quantizer's config."""

    quant_method: str


def _dtype_plan(model: Any, settings: Any) -> dict[str, torch.dtype]:
    """The patterns of the tensors that stay in float32."""
    plan = dict(settings.dtype_plan or {})
    if model.config.model_type == "deepseek_v4" and Version(transformers.__version__) < Version("5.27"):
        # Its norms would hand float32 to the next layer. transformers' own quantizer does not widen them either.
        return {key: dtype for key, dtype in plan.items() if not key.endswith("norm")}
    return plan


def _headers(files: list[str]) -> Iterator[tuple[str, Header]]:
    for file in files:
        if not file.endswith(".safetensors"):
            state = modeling_utils.load_state_dict(file, map_location="meta")
            yield from ((key, Header(each.dtype, tuple(each.shape))) for key, each in state.items())
            continue
        with safe_open(file, "pt") as opened:
            for key in opened.keys():  # noqa: SIM118
                dtype, shape = (found := opened.get_slice(key)).get_dtype(), tuple(found.get_shape())
                yield key, Header(_DTYPES.get(dtype, dtype), shape)


def _without_packed(plan: Plan, routes: dict[str, Route], state: dict[str, Any], is_empty: bool) -> dict[str, Any]:
    """The checkpoint as transformers is to see it."""
    taken = {key for route in routes.values() for each in route.all_weights for key in each.keys}
    taken |= {key for each in plan.dense for key in each.keys}
    rest = {key: each for key, each in state.items() if key not in taken}
    for weight in plan.dense:
        scales = state[str(weight.scales)][...].to("cpu", copy=True)
        plan.dense_scales[weight.name] = as_held(scales)
        empty = torch.empty(dense.shape_of(weight, plan.checkpoint), device="meta")
        rest[weight.name] = empty if is_empty else dense.Expanded(state[weight.data], scales, empty.shape[1])
    return rest


def _forget(offloaded: Any, keys: set[str]) -> None:
    """What is offloaded to disk is read from the checkpoint if this index has it, and else written anew."""
    for name in [name for name, entry in (offloaded or {}).items() if entry["weight_name"] in keys]:
        del offloaded[name]


def _load_dequantized(stock: Any, model: Any, state: dict[str, Any], settings: Any, offloaded: Any) -> Any:
    config = settings.hf_quantizer.quantization_config
    if method_of(vars(config)) == "fp8":
        scaled = dequantizing.with_stacks_scaled(dequantizing.with_even_blocks(state, config), config, settings.dtype)
        _forget(offloaded, {key for key in state if scaled.get(key) is not state[key]})
        state = scaled
    with dequantizing.casting(model, _dtype_plan(model, settings)):
        report, offloaded = stock(model, state, settings, offloaded)
    dequantizing.check_applied(model, report.unexpected_keys)
    return report, offloaded


def watch_loading() -> None:
    """Wrap transformers' choice of a quantizer, and its loader. A model that does not ask for us passes through."""
    module: Any = modeling_utils
    stock, load = module.get_hf_quantizer, module.convert_and_load_state_dict_in_model

    @wraps(stock)
    def get_hf_quantizer(config: Any, quantization_config: Any, device_map: Any, *rest: Any, **named: Any) -> Any:
        if not named.get("gguf_file") and (scheme := choose(config, quantization_config)):
            return Quantizer(scheme), config, device_map
        return stock(config, quantization_config, device_map, *rest, **named)

    @wraps(load)
    def convert_and_load(model: Any, state_dict: Any, load_config: Any, disk_offload_index: Any = None) -> Any:
        if isinstance(ours := load_config.hf_quantizer, Quantizer):
            return ours.load(load, model, state_dict, load_config, disk_offload_index)
        if dequantizing.is_dequantizing(model, ours):
            return _load_dequantized(load, model, state_dict, load_config, disk_offload_index)
        return load(model, state_dict, load_config, disk_offload_index)

    module.get_hf_quantizer, module.convert_and_load_state_dict_in_model = get_hf_quantizer, convert_and_load
