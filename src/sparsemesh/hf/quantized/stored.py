"""Which of a checkpoint's tensors make up each weight, and whether they fit together. Only headers are read."""

from collections.abc import Iterator
from typing import NamedTuple

import torch

from sparsemesh.core.arguments import FLOATS
from sparsemesh.hf.experts.forward import NAME
from sparsemesh.hf.experts.packed import SCALES
from sparsemesh.hf.quantized.schemes import COMPRESSED, Scheme, cure
from sparsemesh.moe.quantized.formats import FORMATS, FP8, MXFP4

STACKED_SCALES = "_proj_scale_inv"
"""How the name of FP8 scales ends, if they are for all of a layer's experts."""
OTHER_SCALES = ("scale", "qscale_weight")
"""What some checkpoints call a linear layer's `weight_scale_inv`."""
_NARROW = (torch.float8_e4m3fn, torch.float8_e5m2, torch.int8, torch.uint8, torch.int32)
_UNKNOWN = ("weight_zero_point", "weight_g_idx", "weight_global_scale", "input_scale", "activation_scale")


class Header(NamedTuple):
    """Of one stored tensor. A dtype that we do not know stays a string."""

    dtype: torch.dtype | str
    shape: tuple[int, ...]


class Stored(NamedTuple):
    """One weight. The names are those that its tensors should have, so some may be absent."""

    name: str
    """What it would be called if it were not quantized."""
    data: str
    scales: str | None = None
    """None if it is not quantized."""
    sizes: str | None = None
    """compressed-tensors stores the weight's shape as a tensor."""

    @property
    def keys(self) -> list[str]:
        """The names of its tensors."""
        return [key for key in self[1:] if key is not None]


class Checkpoint(NamedTuple):
    """All that is known before a weight is read."""

    scheme: Scheme
    headers: dict[str, Header]

    def weights(self) -> list[Stored]:
        """Every stored tensor is in one of these."""
        quantized = {each.name: each for each in self._quantized()}
        claimed = {key for each in quantized.values() for key in each.keys}
        return [*quantized.values(), *(Stored(key, key) for key in self.headers if key not in claimed)]

    def _quantized(self) -> Iterator[Stored]:
        """Either tensor gives a weight away, so that the lack of the other is noticed."""
        method, headers = self.scheme.method, self.headers
        for key, (dtype, shape) in headers.items():
            stem, _, leaf = key.rpartition(".")
            if method == COMPRESSED and leaf in ("weight_packed", "weight_scale"):
                sizes = f"{stem}.weight_shape" if f"{stem}.weight_shape" in headers else None
                yield Stored(f"{stem}.weight", f"{stem}.weight_packed", f"{stem}.weight_scale", sizes)
            elif method == "mxfp4" and leaf.endswith(("_proj_blocks", "_proj_scales")):
                name = key.rpartition("_")[0]
                yield Stored(name, f"{name}_blocks", f"{name}_scales")
            elif method == NAME and (leaf.endswith(f"_proj{SCALES}") or (leaf.endswith("_proj") and dtype in _NARROW)):
                yield Stored(name := key.removesuffix(SCALES), name, name + SCALES)
            elif method == "fp8" and leaf.endswith("_scale_inv"):
                yield Stored(name := key.removesuffix("_scale_inv"), name, key)
            elif method == "fp8" and leaf in OTHER_SCALES and len(shape) == 2:
                yield Stored(f"{stem}.weight", f"{stem}.weight", key)
            elif method == "fp8" and dtype in _NARROW[:3]:
                names = [f"{stem}.{each}" for each in OTHER_SCALES if leaf == "weight"]
                yield Stored(key, key, next((each for each in names if each in headers), f"{key}_scale_inv"))

    def refusal(self, cause: str) -> ValueError:
        """For a checkpoint that may be whole, and that we cannot keep packed."""
        return ValueError(f"{cause}; {cure(self.scheme.method)}")

    def dtype(self, key: str | None) -> torch.dtype:
        """Of a tensor that `check` has passed."""
        dtype = self.headers[str(key)].dtype
        assert isinstance(dtype, torch.dtype)
        return dtype

    def format_of(self, weight: Stored) -> tuple[str, tuple[int, int]]:
        """With its block. DeepSeek-V4 has experts in MXFP4, though its `quant_method` is "fp8"."""
        if self.scheme.method == "fp8" and self.headers[weight.data].dtype == torch.int8:
            return MXFP4.name, MXFP4.blocks[0]
        return self.scheme.format, self.scheme.block

    def check_present(self, weight: Stored) -> None:
        """Raise ValueError unless it has its data and scales, and nothing that would change their meaning."""
        if absent := [key for key in weight.keys if key not in self.headers]:
            found = next(key for key in weight.keys if key in self.headers)
            raise ValueError(f"the checkpoint has {found}, but no {absent[0]}; fetch or save it again")
        for key in (f"{weight.name.rpartition('.')[0]}.{leaf}" for leaf in _UNKNOWN):
            if key in self.headers:
                raise self.refusal(f"the checkpoint has {key}, which the fused experts would not apply")

    def check_not_codes(self, weight: Stored) -> None:
        """Raise ValueError for codes without scales, which transformers would cast and take for the weights."""
        if weight.scales is None and (dtype := self.headers[weight.data].dtype) not in FLOATS:
            raise self.refusal(f"the checkpoint's {weight.data} is {dtype}, and has no scales that we know")

    def check(
        self, weight: Stored, shape: tuple[int, ...], is_flipped: bool = False, scaled: tuple[int, ...] | None = None
    ) -> None:
        """Raise ValueError unless it holds a weight of `[..., N, K]`, or if `is_flipped` its transpose.

        `scaled` is the shape that its scales are for, if they are those of a whole stack.
        """
        self.check_present(weight)
        *experts, rows, columns = shape
        if weight.scales is None:
            return self._expect(weight.data, FLOATS, (*experts, rows, columns), is_flipped, "the model")
        name, (height, width) = self.format_of(weight)
        found, whose = FORMATS[name], f"{name} of {list(shape)} in blocks of {height} x {width}"
        data = (*experts, rows, found.data_columns(columns))
        if self.scheme.method == NAME:
            data = (*experts, rows * data[-1])
        elif self.scheme.method == "mxfp4":
            data = (*data[:-1], -(-columns // 32), 16)
        # Qwen ships some of its FP8 scales in bfloat16.
        scale_dtypes = (*found.scale_dtypes, torch.bfloat16, torch.float16) if found is FP8 else found.scale_dtypes
        self._expect(weight.data, found.data_dtypes, data, is_flipped, whose)
        *experts, rows, columns = scaled or shape
        grid = (*experts, -(-rows // height), -(-columns // width))
        return self._expect(weight.scales, scale_dtypes, grid, is_flipped, whose)

    def _expect(
        self, key: str, dtypes: tuple[torch.dtype, ...], shape: tuple[int, ...], is_flipped: bool, whose: str
    ) -> None:
        found, shape = self.headers[key], (*shape[:-2], shape[-1], shape[-2]) if is_flipped else shape
        if found.dtype not in dtypes:
            needed = f"is {found.dtype}, and {whose} needs {' or '.join(map(str, dtypes))}"
        elif found.shape != shape:
            needed = f"is {list(found.shape)}, and {whose} needs {list(shape)}"
        else:
            return
        raise ValueError(f"the checkpoint's {key} {needed}; see that its config.json belongs to these weights")
