"""Running torch's ops on shapes alone.

Tensors become torch's fake ones. Only bookkeeping keeps its values: scalars, and integer tensors that are small,
as long as all that they came from had values too. That is what lets a program count, sort and split its tokens.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, UntypedStorage
from torch._subclasses import fake_tensor
from torch.utils._pytree import tree_map_only

from sparsemesh.sim.compute import layouts
from sparsemesh.sim.errors import NoValueError
from sparsemesh.sim.source import calling_line, is_called_by_integration

MOST_KEPT = 4 * 2**20
"""The bytes of an integer tensor with values."""
_ROOM_FOR_PAYLOADS = 4
"""As a multiple. A message that carries one is sized for the worst case, and received into a new buffer."""
_MOST_DRAWN = 2**27
_unknown: "WeakValueDictionary[int, UntypedStorage]" = WeakValueDictionary()

Draw = Callable[[int, int, int], Tensor]


def has_values(tensor: Tensor) -> bool:
    """False for a fake tensor, and for a real one that a fake one was written to."""
    return not (isinstance(tensor, fake_tensor.FakeTensor) or id(tensor.untyped_storage()) in _unknown)


def forget(tensor: Tensor) -> None:
    """From now on this tensor, and its views, have no values."""
    if not isinstance(tensor, fake_tensor.FakeTensor):
        _unknown[id(tensor.untyped_storage())] = tensor.untyped_storage()


def trust_again() -> None:
    """Before a run. A tensor from outside has kept its values, whatever an earlier run made of it."""
    _unknown.clear()


def needs_values(
    what: str, cure: str = "Run with values, or take that number from shapes, or from the indices that topk gives."
) -> NoValueError:
    """The error for a program that looks at what is not there."""
    return NoValueError(f"with values=False there is no value for {what}\n  at {calling_line().quoted}\n  {cure}")


def tensors_in(values: Any) -> list[Tensor]:
    """Those in an op's arguments or results."""
    if isinstance(values, Tensor):
        return [values]
    return [tensor for value in values for tensor in tensors_in(value)] if isinstance(values, list | tuple) else []


def written_by(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    """The arguments that an op changes."""
    if not func._schema.is_mutable:
        return []
    given = dict(zip((each.name for each in func._schema.arguments), args, strict=False)) | kwargs
    writes = (each.name for each in func._schema.arguments if each.alias_info and each.alias_info.is_write)
    return tensors_in([given.get(name) for name in writes])


def _is_on_meta(kwargs: dict[str, Any], inputs: list[Tensor]) -> bool:
    """What the program itself puts there takes neither memory nor time, so it must not become a fake tensor."""
    device = kwargs.get("device")
    return any(tensor.is_meta for tensor in inputs[:1]) if device is None else device.type == "meta"


@cache
def _payload_of(func: Any) -> int | None:
    """The argument that an operator of ours only carries along with its bookkeeping. Zeros can stand in for it."""
    names = [str(each.type) == "Tensor" and each.name for each in func._schema.arguments]
    return names.index("payload") if func.namespace == "sparsemesh" and "payload" in names else None


class Shapes:
    """One rank's way to run an op."""

    def __init__(self, draw: Draw, note: Callable[[str], None], most_kept: int) -> None:
        self._draw, self._note, self._most_kept = draw, note, most_kept
        self._fake = fake_tensor.FakeTensorMode(allow_non_fake_inputs=True, allow_fallback_kernels=False)

    def run(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any], inputs: list[Tensor]) -> Any:
        """With values if its results are bookkeeping, and its inputs have them."""
        if (at := _payload_of(func)) is not None and self._is_bookkeeping(args[at]) and not has_values(args[at]):
            args = [*args[:at], torch.zeros(args[at].shape, dtype=args[at].dtype), *args[at + 1 :]]
            inputs = tensors_in(args)
        is_real = not any(isinstance(tensor, fake_tensor.FakeTensor) for tensor in inputs)
        is_known = is_real and all(map(has_values, inputs))
        if str(kwargs.get("device")).startswith("cpu:"):  # A real tensor drops the number, and a fake one would not.
            kwargs = kwargs | {"device": torch.device("cpu")}
        written = written_by(func, args, kwargs)
        if (is_real and (func.is_view or _is_on_meta(kwargs, inputs))) or (is_known and written):
            return func(*args, **kwargs)
        if func is torch.ops.aten._to_copy.default and _is_on_meta(kwargs, inputs):
            return func(
                torch.empty_strided(args[0].shape, args[0].stride(), dtype=args[0].dtype, device="meta"), **kwargs
            )
        if func is torch.ops.aten._local_scalar_dense.default and not is_known:
            return self.read(args[0])
        if func is torch.ops.aten._grouped_mm.default and args[0].dtype != torch.bfloat16:
            # torch works out its shape in no other dtype.
            narrow = [self._run_fake(Tensor.bfloat16, [each], {}) for each in args[:2]]
            return self._run_fake(lambda *given: func(*given, **kwargs).to(args[0].dtype), [*narrow, *args[2:]], {})
        try:
            out = self._recall_or_run_fake(func, args, kwargs, inputs)
        except (fake_tensor.DynamicOutputShapeException, fake_tensor.DataDependentOutputException):
            if not is_known:
                raise needs_values(f"the result of {func.overloadpacket.__name__} to depend on") from None
            return func(*args, **kwargs)
        room = _ROOM_FOR_PAYLOADS if at is not None or func is torch.ops.aten.new_empty.default else 1
        if is_known and all(self._is_bookkeeping(each, room) for each in tensors_in(out)):
            return func(*args, **kwargs)
        if func is torch.ops.aten._amp_foreach_non_finite_check_and_unscale_.default:
            written = args[0]  # It is taken to find no overflow, or a loss scaler would skip every step.
        for tensor in written:
            forget(tensor)
        if func is torch.ops.aten.topk.default:
            return out[0], self._choices(args[0], out[1], args[2] if len(args) > 2 else -1)
        return out

    def read(self, tensor: Tensor) -> float:
        """A float can only be reported, so NaN will do. An integer or a truth value would steer the program."""
        if not tensor.dtype.is_floating_point:
            raise needs_values(f"this {str(tensor.dtype).removeprefix('torch.')} tensor")
        if not is_called_by_integration():  # Its checks pass on NaN, and the program sees none.
            self._note(f"a value that is read at {calling_line()} is NaN")
        return math.nan

    def _is_bookkeeping(self, tensor: Tensor, room: int = 1) -> bool:
        is_integer = not (tensor.dtype.is_floating_point or tensor.dtype.is_complex)
        return tensor.numel() <= 1 or (is_integer and tensor.numel() * tensor.element_size() <= room * self._most_kept)

    def _recall_or_run_fake(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any], inputs: list[Tensor]) -> Any:
        if (key := layouts.key_of(func, args, kwargs)) is None:
            return self._run_fake(func, args, kwargs)
        if layouts.is_known(key):
            return layouts.recall(key, inputs, self._fake)
        out = self._run_fake(func, args, kwargs)
        layouts.remember(key, out, inputs)
        return out

    def _run_fake(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """An op that returns an argument returns the real one."""
        originals = {}

        def stand_in(tensor: Tensor) -> Tensor:
            if isinstance(tensor, fake_tensor.FakeTensor) and tensor.fake_mode is self._fake:
                return tensor
            with torch._C._DisableTorchDispatch():
                shell = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
            fake = fake_tensor.FakeTensor(self._fake, shell, tensor.device)
            originals[id(fake)] = tensor
            return fake

        args, kwargs = tree_map_only(Tensor, stand_in, (args, kwargs))
        with self._fake:
            out = func(*args, **kwargs)
        # `Module.to` swaps fake parameters, which it cannot while this holds weak references to them.
        self._fake.fake_tensor_converter.tensor_memo.clear()
        return tree_map_only(Tensor, lambda tensor: originals.get(id(tensor), tensor), out) if originals else out

    def _choices(self, scores: Tensor, indices: Tensor, dim: int) -> Tensor:
        """Routers choose with topk, so this is where the assumed routing comes in."""
        if not (scores.dim() and 0 < scores.numel() <= _MOST_DRAWN and self._is_bookkeeping(indices)):
            return indices
        shape = list(indices.shape)
        top_k = shape.pop(dim)
        drawn = self._draw(math.prod(shape), scores.shape[dim], top_k)
        return drawn.view(*shape, top_k).movedim(-1, dim).contiguous()
