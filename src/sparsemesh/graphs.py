"""What code has to mind while a CUDA graph is captured."""

import torch

_kept: dict[int, object] = {}


def is_capturing(device: torch.device) -> bool:
    """Whether work for this device goes into a graph."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def refuse_first_call(what: str, device: torch.device) -> None:
    """Before a step that waits for the device, and that later calls skip."""
    if is_capturing(device):
        raise RuntimeError(f"{what} cannot run for the first time in a CUDA graph; run it once before the capture")


def keep_for_graphs(owner: object) -> None:
    """A graph holds only addresses, and torch does not say when it is gone. So what it reads is never freed."""
    _kept[id(owner)] = owner
