"""Running `from_pretrained` on a twin of a spread model, which never holds more than one of its matrices.

transformers finds, renames, converts and dequantizes each tensor whole. As the twin is given one, this rank's part is
taken, and the twin gets a single NaN in that shape instead. The private names of transformers' loader stay here.
"""

import os
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Self
from unittest import mock

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers import PreTrainedConfig, modeling_utils
from transformers.core_model_loading import Concatenate, ConversionOps, Interleave, MergeModulelist, WeightConverter

from sparsemesh.hf.experts.packed import SCALES, packings
from sparsemesh.hf.parallel.shards import class_before_fsdp, cut, cut_from, own_indices
from sparsemesh.hf.quantized.dequantizing import in_own_dtype, is_dequantizing
from sparsemesh.hf.quantized.loading import Quantizer, Reader

_DEQUANTIZERS = {"Fp8Dequantize", "Mxfp4Dequantize", "CompressedTensorsDequantize", "DecompressExperts"}


def check_files(folder: str, config: PreTrainedConfig) -> None:
    """Raise OSError if a folder's weights are missing or cut short. Only the headers of safetensors files are read."""
    files, _ = modeling_utils._get_resolved_checkpoint_files(
        folder, variant=None, gguf_file=None, use_safetensors=None, user_agent=None, is_remote_code=False,
        transformers_explicit_filename=getattr(config, "transformers_weights", None),
    )  # fmt: skip
    for file in files or ():
        if file.endswith(".safetensors"):
            try:
                modeling_utils.load_state_dict(file, map_location="meta")
            except Exception as error:  # safetensors has a type of its own.
                raise OSError(f"{os.path.basename(file)} cannot be read, so fetch or save it again: {error}") from error


def lacking(names: list[str]) -> ValueError:
    """The error for weights that the checkpoint does not have."""
    return ValueError(
        f"name_or_dir has no {min(names)}, and lacks {len(names)} of the model's weights in all; "
        "make the model from that checkpoint's config, add adapters afterwards, and for a new head first save what "
        "from_pretrained gives"
    )


def forget_dequantizing(model: Any) -> None:
    """Saving undoes the conversions of loading. Older releases try that on these too, and write no experts."""
    steps = (
        step for each in getattr(model, "_weight_conversions", None) or () for step in getattr(each, "operations", ())
    )
    if any(type(step).__name__ in _DEQUANTIZERS for step in steps) and not hasattr(model, "hf_quantizer"):
        del model._weight_conversions


@contextmanager
def _alone() -> Iterator[None]:
    """Knowing of other ranks, accelerate's settings and compressed-tensors would leave the reading to one of them."""
    with (
        mock.patch("torch.distributed.is_initialized", return_value=False),
        mock.patch.dict(os.environ, HF_DEACTIVATE_ASYNC_LOAD="1"),  # The loader's threads read ahead without limit.
        torch.random.fork_rng(devices=[]),
    ):
        yield


def _check_packings(twin: nn.Module, model: nn.Module) -> None:
    stored, held = (
        [
            (each, getattr(module, name + SCALES).shape)
            for module in whose.modules()
            for name, each in packings(module).items()
        ]
        for whose in (twin, model)
    )
    if stored != held:
        raise ValueError(
            "name_or_dir's experts are not quantized as the model's are; make the model from that checkpoint, with "
            'from_pretrained(name_or_dir, experts_implementation="sparsemesh", device_map="meta", use_kernels=False)'
        )


def _stand_in(like: Tensor, *shape: int) -> Tensor:
    return like.new_full((), torch.nan).expand(shape)


def _is_by_expert(operation: ConversionOps) -> bool:
    """Whether expert e of its result depends only on expert e of its inputs. An unknown operation may not."""
    if type(operation) is MergeModulelist:
        return operation.dim == 0
    if type(operation) in (Concatenate, Interleave):
        return vars(operation)["dim"] in (1, 2, -1, -2)
    return type(operation).__name__ in _DEQUANTIZERS


class _Step(ConversionOps):
    """One of our methods, as an operation of a converter."""

    def __init__(self, method: Callable[[str, dict[str, Any]], dict[str, Any]]) -> None:
        self.method = method

    def convert(self, input_dict: dict[str, Any], *_: Any, **named: Any) -> dict[str, Any]:
        return self.method(named["full_layer_name"], input_dict)

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        return self


class Stream:
    """One reading of a checkpoint.

    Args:
        wanted: The spread model's tensor for each of transformers' names, if it has one.
        park: Is given each of those with this rank's part of its value, and returns the part as it is to be held.

    Attributes:
        parts: This rank's part of each tensor that has been read.
        unused: The stored tensors that the model has no place for, even those that transformers keeps quiet about.
    """

    def __init__(self, wanted: Callable[[str], Tensor | None], park: Callable[[Tensor, Tensor], Tensor]) -> None:
        self._wanted, self._park = wanted, park
        self.parts: dict[Tensor, Tensor] = {}
        self._thinned: dict[str, Tensor] = {}
        self._tied: set[str] = set()  # These stay whole, as transformers compares them to decide whether to tie them.
        self.unused: set[str] = set()

    def read(self, model: Any, name_or_dir: str, **options: Any) -> tuple[Any, dict[str, Any]]:
        """The twin, with all that was not streamed, and `from_pretrained`'s report."""
        stock: Any = class_before_fsdp(model)
        sizes = Counter[torch.dtype]()
        for each in model.parameters():
            sizes[each.dtype] += each.numel() * each.is_floating_point()
        dtype = sizes.most_common(1)[0][0]

        def load_weights(twin: Any, state: Any, files: Any, settings: Any, *rest: Any, **named: Any) -> Any:
            twin.__class__ = stock
            self._tied = {name for pair in twin.all_tied_weights_keys.items() for name in pair}
            self._match_dtypes(twin, dtype)
            _check_packings(twin, model)
            if isinstance(settings.hf_quantizer, Quantizer):
                settings.hf_quantizer.divert = self._take_packed
            with self._thinning(twin, settings), self._diverting(twin):
                found = stock._load_pretrained_model(twin, state, files, settings, *rest, **named)
            self._check(twin, found[0])
            return found

        members = {"__module__": stock.__module__, "_load_pretrained_model": staticmethod(load_weights)}
        kind: Any = type(stock.__name__, (stock,), members)
        with _alone():
            twin, report = kind.from_pretrained(
                name_or_dir, **options, dtype=dtype, attn_implementation="eager",
                use_kernels=False, trust_remote_code=False, output_loading_info=True,
            )  # fmt: skip
        if hasattr(twin, "_weight_conversions"):  # So that saving gives back the layout that was read.
            model._weight_conversions = twin._weight_conversions
        return twin, report

    def take(self, own: Tensor, whole: Tensor) -> None:
        """Keep this rank's part of a value, unless it has one already."""
        if own not in self.parts:
            self.parts[own] = self._park(own, cut(whole.detach(), own))

    def _take_packed(self, name: str, read: Reader) -> None:
        """Read this rank's experts of a quantized matrix. FSDP2 may cut its data and its scales differently."""
        owns: dict[str, Any] = {key: self._wanted(key) for key in (name, name + SCALES)}
        indices = {key: own_indices(own, 0) for key, own in owns.items()}
        rows = {key: list(range(len(owns[key]))) if each is None else each.tolist() for key, each in indices.items()}
        experts = sorted({row for each in rows.values() for row in each})
        for key, found in read(experts, "cpu").items():
            part = found if rows[key] == experts else found[[experts.index(row) for row in rows[key]]]
            self.parts[owns[key]] = self._park(owns[key], cut_from(1, part, owns[key]))

    def _match_dtypes(self, twin: nn.Module, usual: torch.dtype) -> None:
        """A parameter that the user has cast is read in its own dtype, and not rounded to the model's on the way."""
        for name, parameter in twin.named_parameters():
            own = self._wanted(name)
            if own is not None and parameter.dtype == usual != own.dtype and own.is_floating_point():
                parameter.data = parameter.data.to(own.dtype)

    def _check(self, twin: Any, found: Any) -> None:
        """Before transformers goes on to allocate and draw whatever is missing."""
        self.unused = set(found.unexpected_keys)
        for name, cause in sorted(found.conversion_errors.items()):
            raise ValueError(f"transformers cannot make {name} from what name_or_dir holds: {cause.strip()[-400:]}")
        for name, stored, expected in sorted(found.mismatched_keys):
            raise ValueError(
                f"name_or_dir has {name} as {list(stored)}, and the model as {list(expected)}; "
                "make the model from that checkpoint's config"
            )
        missing = [name for name in found.missing_keys if name not in twin.all_tied_weights_keys]
        if any(name in missing for name, each in twin.named_parameters() if each.dim() == 3):
            raise lacking(missing)

    @contextmanager
    def _diverting(self, twin: Any) -> Iterator[None]:
        paths = {module: f"{path}." if path else "" for path, module in twin.named_modules()}

        def divert(module: nn.Module, name: str, whole: Tensor | None) -> Any:
            if (
                module not in paths
                or whole is None
                or whole.is_meta
                or whole.dim() < 2
                or not whole.is_floating_point()
            ):
                return None
            # Beside a weight that is still quantized lie scales, which the spread model does not have.
            if any(self._wanted(paths[module] + each) is None for each, _ in module.named_parameters(recurse=False)):
                return None
            own: Any = self._wanted(paths[module] + name)
            if own.shape != whole.shape or paths[module] + name in self._tied or own in self.parts:
                return None
            self.take(own, whole)
            stand_in = nn.Parameter(_stand_in(whole.detach(), *whole.shape), whole.requires_grad)
            vars(stand_in).update(vars(whole))
            return stand_in

        with register_module_parameter_registration_hook(divert):
            yield

    @contextmanager
    def _thinning(self, twin: Any, settings: Any) -> Iterator[None]:
        """Where experts are converted one by one, drop other ranks' first. They are views of files, and stay unread."""
        mapping, is_cast = settings.weight_mapping or (), is_dequantizing(twin, settings.hf_quantizer)
        keep_own = _Step(partial(self._keep_own, twin if is_cast else None))
        converters = [each for each in mapping if isinstance(each, WeightConverter) and len(each.target_patterns) == 1]
        originals = [(each, each.operations) for each in converters if all(map(_is_by_expert, each.operations))]
        for converter, operations in originals:
            converter.operations = [_Step(self._drop_others), *operations, keep_own]
        try:
            yield
        finally:
            for converter, operations in originals:
                converter.operations = operations

    def _drop_others(self, name: str, sources: dict[str, list[Tensor]]) -> dict[str, Any]:
        own = None if name in self._tied else self._wanted(name)
        if own is None or own.dim() != 3 or (rows := own_indices(own, 0)) is None or len(rows) == 0:
            return sources
        if all(len(each) == len(own) and each[0].dim() < 3 for each in sources.values()):
            thin = {key: [each[row] for row in rows.tolist()] for key, each in sources.items()}
        elif all(len(each) == 1 and each[0].dim() >= 3 and len(each[0]) == len(own) for each in sources.values()):
            thin = {key: [torch.stack([each[0][row] for row in rows.tolist()])] for key, each in sources.items()}
        else:
            return sources
        self._thinned[name] = rows
        return thin

    def _keep_own(self, cast_like: nn.Module | None, name: str, converted: dict[str, Any]) -> dict[str, Any]:
        if (rows := self._thinned.pop(name, None)) is None:
            return converted
        own: Any = self._wanted(name)
        ((key, part),) = converted.items()
        part = part[0] if isinstance(part, list) else part
        part = part if cast_like is None else in_own_dtype(cast_like, name, part)
        if part.shape == (len(rows), *own.shape[1:]):
            self.parts[own] = self._park(own, cut_from(1, part, own))
        # If it has another shape, transformers now reports that.
        return {key: _stand_in(part, len(own) * len(part) // len(rows), *part.shape[1:])}
