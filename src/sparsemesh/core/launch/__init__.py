"""Runs a rank program under a watchdog: on ranks of our own, or on those of a `torchrun` job."""

from sparsemesh.core.launch.job import Job, plan_job
from sparsemesh.core.launch.rank import Rank, RankError
from sparsemesh.core.launch.run import Outcome, run_ranks
from sparsemesh.core.launch.watchdog import Fault

__all__ = ["Fault", "Job", "Outcome", "Rank", "RankError", "plan_job", "run_ranks"]
