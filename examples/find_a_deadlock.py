"""Find a deadlock on a laptop, before it hangs a cluster: the simulator names the ranks that wait, and their lines.

python examples/find_a_deadlock.py
"""

import torch
import torch.distributed as dist

import sparsemesh
from sparsemesh.sim import DeadlockError


def send_first() -> int:
    """Pass a tensor around a ring. Every rank sends before it receives, so no send ever finds its receive."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    mine, theirs = torch.full((2**20,), rank), torch.empty(2**20, dtype=torch.int64)
    dist.send(mine, (rank + 1) % ranks)
    dist.recv(theirs, (rank - 1) % ranks)
    return int(theirs[0])


def both_at_once() -> int:
    """The cure: the send and the receive start together."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    mine, theirs = torch.full((2**20,), rank), torch.empty(2**20, dtype=torch.int64)
    both = [dist.P2POp(dist.isend, mine, (rank + 1) % ranks), dist.P2POp(dist.irecv, theirs, (rank - 1) % ranks)]
    for work in dist.batch_isend_irecv(both):
        work.wait()
    return int(theirs[0])


def main() -> None:
    """Run both on four simulated H100s."""
    for program in (send_first, both_at_once):
        try:
            result = sparsemesh.simulate(program, "h100-8", ranks=4)
        except DeadlockError as error:
            print(f"{program.__name__}: {error}\n")
        else:
            print(f"{program.__name__}: the ranks got {result.returns}, in a predicted {result.seconds * 1e6:.0f} us")


if __name__ == "__main__":
    main()
