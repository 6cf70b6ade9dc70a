"""The quantities behind the accuracy rule and the memory promise."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

_ROWS_AT_ONCE = 2**14


def error_norms(result: Tensor, truth: Tensor) -> tuple[float, float]:
    """The norm of the error against a float64 truth: over the whole tensor, and in the worst row. NaN shows as NaN."""
    pieces = (tensor.reshape(-1, truth.shape[-1]).split(_ROWS_AT_ONCE) for tensor in (result, truth))
    rows = torch.cat([(found.double() - exact).norm(dim=1) for found, exact in zip(*pieces, strict=True)])
    return rows.norm().item(), rows.max().item()


def inaccuracy(
    name: str, result: Tensor, plain: Tensor, truth: Tensor, ulps: float = 0, row_slack: float = 0
) -> str | None:
    """How a result breaks the accuracy rule, if it does: against float64, at most twice plain PyTorch's error.

    `ulps` is slack for a sample so small that PyTorch may be exact by luck. `row_slack` is for the worst row alone, as
    a share of the largest row. The rule allows one ulp of the dtype that the op computes in; most checks do without.
    """
    whole, largest_row = error_norms(torch.zeros_like(result), truth) if ulps or row_slack else (0, 0)
    share = ulps * torch.finfo(result.dtype).eps
    slacks = share * whole, max(share, row_slack) * largest_row
    found = zip(("overall", "in a row"), error_norms(result, truth), error_norms(plain, truth), slacks, strict=True)
    for scope, ours, theirs, slack in found:
        if not ours <= 2 * theirs + slack:
            return f"{name} is off by {ours:.3g} {scope}, against PyTorch's {theirs:.3g}"
    return None


def kept_bytes(function: Callable[..., object], inputs: Sequence[Tensor]) -> int:
    """The bytes that `function(*inputs)` saves for backward, the inputs themselves not counted."""
    storages: dict[int, torch.UntypedStorage] = {}

    def note(tensor: Tensor) -> Tensor:
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        function(*inputs)
    given = {tensor.untyped_storage().data_ptr() for tensor in inputs}
    return sum(storage.nbytes() for address, storage in storages.items() if address not in given)
