"""Runs a rank program under a watchdog: on ranks of our own, or on those of a `torchrun` job."""

from sparsemesh.launch.job import Job, plan_job
from sparsemesh.launch.rank import Rank, RankError
from sparsemesh.launch.run import Outcome, run_ranks
from sparsemesh.launch.watchdog import Fault

__all__ = ["Fault", "Job", "Outcome", "Rank", "RankError", "plan_job", "run_ranks"]
