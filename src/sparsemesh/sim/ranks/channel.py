"""Where the ranks of one group meet.

Collectives match in the order in which each rank calls them, and run one after another, as on NCCL. Messages match
in order between two ranks, by tag. Values arrive when some rank waits, so a missing wait shows as stale data.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache

from sparsemesh.sim.engine import Task
from sparsemesh.sim.errors import MismatchError, UnreachableError
from sparsemesh.sim.mesh.algorithms import candidates, direct
from sparsemesh.sim.mesh.costs import Cost, cost_of
from sparsemesh.sim.mesh.fabric import Fabric
from sparsemesh.sim.ranks.movement import deliver
from sparsemesh.sim.ranks.post import Post
from sparsemesh.sim.result import Op
from sparsemesh.sim.source import calling_line
from sparsemesh.sim.timeline import Moment, Timeline, Transfer


def _listed(numbers: Sequence[int]) -> str:
    return f"[{', '.join(map(str, numbers[:8]))}{', ...' * (len(numbers) > 8)}]"


class Channel:
    """One group, as all its members share it. A `place` is a rank within it."""

    def __init__(self, name: str, ranks: Sequence[int], tasks: Sequence[Task], fabric: Fabric) -> None:
        self.name, self.ranks, self._tasks, self._fabric = name, ranks, [tasks[rank] for rank in ranks], fabric
        self._timeline: Timeline = tasks[0].engine.timeline
        self._calls = [0] * len(ranks)
        self._meetings: dict[int, dict[int, Post]] = defaultdict(dict)
        self._unmatched: dict[tuple[str, int], list[Post]] = defaultdict(list)
        """Sends and receives, by the place that they go to."""
        self._last: dict[tuple[int, int] | None, Moment] = {}
        """The end of the last message between two places, and under None of the last collective."""
        self._undelivered: list[Sequence[Post]] = []
        self._costs = cache(self._find_costs)

    def post(self, post: Post, place: int) -> None:
        """Join a collective, or offer or ask for a message."""
        post.task, post.place, post.line = self._tasks[place], place, calling_line()
        post.task.spend_host()
        post.task.wait_for_host()
        post.ready = post.task.stream.tail
        try:
            if post.op in ("send", "recv"):
                self._post_message(post)
            else:
                self._post_collective(post)
        except UnreachableError as error:
            post.task.fail(UnreachableError(f"{error}\n{self._quoted(post)}"))

    def finish(self, post: Post) -> Moment:
        """Block until a post is matched, and see that its values are there. Return the time of its end."""
        while post.done is None:
            post.task.block(self.describe(post), lambda: self._awaited(post), post.line)
        matched, self._undelivered = self._undelivered, []
        for posts in matched:
            self._deliver(posts)
        return post.done

    def _deliver(self, posts: Sequence[Post]) -> None:
        deliver(posts)

    def describe(self, post: Post) -> str:
        """The call, with global ranks."""
        counts = post.counts[0] if len(post.counts) == 1 else _listed(post.counts)
        parts = [] if post.op == "barrier" else [f"{counts} x {str(post.dtype).removeprefix('torch.')}"]
        if post.peer is not None:
            parts.append(f"{({'send': 'to', 'recv': 'from'}).get(post.op, 'root')} {self.ranks[post.peer]}")
        parts += [post.operator] if post.operator else [f"tag {post.tag}"] if post.tag else []
        where = f" on {self.name}, of ranks {_listed(self.ranks)}" if self.name != "world" else ""
        return f"{post.op}({', '.join(parts)}){where}"

    def _awaited(self, post: Post) -> list[Task]:
        if post.op in ("send", "recv"):
            others = [task for task in self._tasks if task is not post.task]
            return others if post.peer is None else [self._tasks[post.peer]]
        meeting = next(meeting for meeting in self._meetings.values() if meeting.get(post.place) is post)
        return [task for place, task in enumerate(self._tasks) if place not in meeting]

    def _quoted(self, post: Post) -> str:
        return f"  {post.task.name} calls {self.describe(post)}\n    at {post.line.quoted}"

    def _mismatch(self, what: str, first: Post, second: Post) -> MismatchError:
        return MismatchError(f"mismatch: {what}\n{self._quoted(first)}\n{self._quoted(second)}")

    def _post_collective(self, post: Post) -> None:
        number = self._calls[post.place]
        self._calls[post.place] += 1
        meeting = self._meetings[number]
        first = next(iter(meeting.values()), post)
        if what := first.disagreement(post):
            what = (
                f"{first.task.name} and {post.task.name} differ in the {what} of their collective number {number + 1}"
            )
            post.task.fail(self._mismatch(what, first, post))
        meeting[post.place] = post
        if post.op == "all_to_all":
            self._check_splits(post, meeting)
        if len(meeting) == len(self.ranks):
            del self._meetings[number]
            self._run_collective([meeting[place] for place in range(len(meeting))])

    def _check_splits(self, post: Post, meeting: dict[int, Post]) -> None:
        for other in meeting.values():
            for sender, receiver in ((post, other), (other, post)):
                sent, expected = sender.counts[receiver.place], receiver.counts_received[sender.place]
                if sent != expected:
                    what = f"{sender.task.name} sends {sent} elements to {receiver.task.name}, which expects {expected}"
                    post.task.fail(self._mismatch(what, sender, receiver))

    def _find_costs(self, op: str, root: int | None) -> list[Cost]:
        return [cost_of(traffic, self._fabric.topology) for traffic in candidates(self._fabric, op, self.ranks, root)]

    def _run_collective(self, posts: list[Post]) -> None:
        first = posts[0]
        root = None if first.peer is None else self.ranks[first.peer]
        logged, size, scale = [first.size] * len(posts), first.size, first.dtype.itemsize
        if first.op == "all_to_all":
            logged = [post.size - post.counts[post.place] * scale for post in posts]
        if first.op == "all_to_all" and len({count for post in posts for count in post.counts}) > 1:
            pairs = ((post, *each) for post in posts for each in zip(self.ranks, post.counts, strict=True))
            messages = ((self.ranks[post.place], rank, count * scale) for post, rank, count in pairs if count)
            cost, size = cost_of(direct(self._fabric, messages), self._fabric.topology), 1
        else:
            cost = min(self._costs(first.op, root), key=lambda cost: float(cost.seconds(size)))
        self._run(posts, None, cost, size, [root] * len(posts), logged)

    def _post_message(self, post: Post) -> None:
        is_send = post.op == "send"
        target = post.peer if is_send and post.peer is not None else post.place
        others = self._unmatched["recv" if is_send else "send", target]
        for other in others:
            send, receive = (post, other) if is_send else (other, post)
            if send.tag == receive.tag and receive.peer in (None, send.place):
                others.remove(other)
                self._run_message(send, receive, post.task)
                return
        self._unmatched[post.op, target].append(post)

    def _run_message(self, send: Post, receive: Post, running: Task) -> None:
        if (send.dtype, send.counts) != (receive.dtype, receive.counts):
            what = "dtype" if send.dtype != receive.dtype else "size"
            running.fail(self._mismatch(f"a send and its receive differ in {what}", send, receive))
        receive.peer = send.place
        source, target = self.ranks[send.place], self.ranks[receive.place]
        cost = cost_of(direct(self._fabric, [(source, target, 1)]), self._fabric.topology)
        self._run([send, receive], (source, target), cost, send.size, [target, source], [send.size] * 2)

    def _run(
        self, posts: list[Post], line: tuple[int, int] | None, cost: Cost, size: int,
        peers: Sequence[int | None], logged: list[int],
    ) -> None:  # fmt: skip
        entries = [(self.ranks[post.place], post.op, post.ready) for post in posts]
        hops, algorithm = len(cost.traffic.chain), cost.traffic.algorithm

        def log(start: float, end: float) -> Iterator[Op]:
            for (rank, op, ready), peer, count in zip(entries, peers, logged, strict=True):
                yield Op(rank, op, peer, count, start, end, hops, "communication", self.name, ready.seconds, algorithm)

        after = [self._last.get(line, self._timeline.zero), *(post.ready for post in posts)]
        what = Transfer(cost.latency, cost.traffic.loads, size, cost.moving(size))
        self._last[line] = self._timeline.transfer(after, what, log)
        self._undelivered.append(posts)
        for post in posts:
            post.done = self._last[line]
            post.task.wake()
