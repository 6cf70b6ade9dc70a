"""Each step is one launch."""

from sparsemesh.moe.parallel.collectives.backends.triton.planning import admit, count, place
from sparsemesh.moe.parallel.collectives.backends.triton.rows import collect, dispatch, send_back

__all__ = ["admit", "collect", "count", "dispatch", "place", "send_back"]
