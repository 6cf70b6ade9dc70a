"""Planning a job, and whom the watchdog blames."""

import pytest
import torch
import torch.distributed as dist

from sparsemesh.core.launch import plan_job
from sparsemesh.core.launch.watchdog import Pulse, State, Watchdog

TORCHRUN = {"RANK": "5", "WORLD_SIZE": "8", "LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "4", "GROUP_WORLD_SIZE": "2"}


@pytest.fixture
def two_gpus(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(dist, "is_nccl_available", lambda: True)


@pytest.mark.usefixtures("two_gpus")
def test_gpus_are_shared_only_when_there_are_too_few():
    own = plan_job()
    assert (own.backend, own.size, own.shares_gpus, "NCCL_HOSTID" in own.environment(0)) == ("nccl", 2, False, False)
    shared = plan_job(ranks=3)
    assert [shared.device(rank).index for rank in range(3)] == [0, 1, 0]
    assert len({shared.environment(rank)["NCCL_HOSTID"] for rank in range(3)}) == 3
    assert own.environment(0)["NCCL_SOCKET_IFNAME"] == plan_job("gloo").environment(0)["GLOO_SOCKET_IFNAME"] == "lo"


@pytest.mark.usefixtures("two_gpus")
def test_torchruns_job_is_taken_as_it_is(monkeypatch):
    for name, value in TORCHRUN.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(ValueError, match="MASTER_ADDR"):
        plan_job()
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    monkeypatch.setenv("MASTER_PORT", "29500")
    job = plan_job()
    assert (job.size, job.nodes, list(job.own_ranks), job.device(5).index, job.leads) == (8, 2, [5], 1, False)
    assert "NCCL_SOCKET_IFNAME" not in job.environment(5)
    with pytest.raises(ValueError, match="torchrun started 8"):
        plan_job(ranks=4)


def test_nccl_needs_a_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    with pytest.raises(ValueError, match="use --backend gloo"):
        plan_job("nccl")


def verdict(*pulses, silent=()):
    """When and why a job ends whose ranks are like this from the first second, with a timeout of ten."""
    watchdog = Watchdog(len(pulses), 10, now=0)
    for second in range(1, 100):
        for rank, pulse in enumerate(pulses):
            watchdog.hear(rank, pulse._replace(beats=1 if rank in silent else second), second)
        if fault := watchdog.fault(second):
            return second, fault.message
    return None


def test_the_culprit_is_named_and_not_its_victims():
    waiting, ahead = Pulse(steps=2, step="gather"), Pulse(steps=3, step="scatter")
    victim = waiting._replace(state=State.raised, error="connection closed")
    dead = waiting._replace(state=State.died, error="Killed")
    assert verdict(victim, dead, waiting) == (1, "rank 1 died in gather (Killed)")
    assert verdict(victim, waiting) == (3, "rank 0 failed in gather: connection closed")
    assert verdict(victim, waiting, silent=[1]) == (3, "rank 1 stopped answering in gather: frozen, killed or cut off")
    assert verdict(waiting, waiting, silent=[0]) == (
        11,
        "rank 0 stopped answering in gather: frozen, killed or cut off",
    )
    assert verdict(waiting, waiting._replace(line="a.py:7")) == (11, "rank 1 got stuck for 10 s in gather, at a.py:7")
    assert verdict(ahead, waiting, ahead) == (11, "rank 1 got stuck for 10 s in gather, waiting in the backend")
    assert verdict(waiting, Pulse()) == (60, "rank 1 did not start in 60 s")
    assert verdict(waiting._replace(state=State.done)) is None
