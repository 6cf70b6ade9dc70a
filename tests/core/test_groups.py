"""Which GPU a rank takes to be its own."""

import pytest
import torch
import torch.distributed as dist

from sparsemesh.core.groups import meeting_place
from sparsemesh.moe.parallel.symmetric.memory import own_device


@pytest.mark.parametrize(("bound", "expected"), [(torch.device("cuda", 3), 3), (None, 1)])
def test_the_device_that_the_group_is_bound_to_comes_before_the_current_one(monkeypatch, bound, expected):
    group = dist.ProcessGroup(dist.HashStore(), 0, 1)
    group.bound_device_id = bound
    monkeypatch.setattr(dist, "get_backend_config", lambda group: "cuda:nccl")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 1)
    assert meeting_place(group) == own_device(group) == torch.device("cuda", expected)
