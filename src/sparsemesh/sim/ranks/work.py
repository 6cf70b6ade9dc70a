"""The handle of a call that is under way."""

from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from sparsemesh.core.autograd_state import NO_BACKWARD, running_backward
from sparsemesh.sim.ranks.channel import Channel
from sparsemesh.sim.ranks.post import Post

_MOST_POLLS = 10_000
_LONGEST_POLLING = 600.0
"""After so many polls, or seconds of nothing else, a loop is taken to wait, so that its deadlock shows."""


class Work(dist.Work):
    """`pending` is its rank's list of the calls that nothing has waited for."""

    def __init__(self, channel: Channel, posts: list[Post], pending: dict[Post, Channel]) -> None:
        super().__init__()
        self._channel, self._posts, self._pending, self._polls = channel, posts, pending, 0
        self._results = [tensor for post in posts for tensor in post.receives or post.sends]
        self._held = [post.sends for post in posts]
        pending |= dict.fromkeys(posts, channel)

    def wait(self, timeout: timedelta | None = None) -> bool:
        """The current stream goes on after the call's end."""
        for post in self._posts:
            post.task.stream.wait(self._channel.finish(post))
            self._pending.pop(post, None)
        self._held = []
        return True

    def synchronize(self) -> None:
        """The same."""
        self.wait()

    block_current_stream = synchronize

    def is_completed(self) -> bool:
        """Whether it has ended by the time that this rank has reached."""
        self._polls += 1
        for post in self._posts:
            polling = post.task.stream.poll()
            now = post.task.catch_up()
            has_ended = post.done is not None and post.done.event.processed and post.done.seconds <= now
            if not has_ended and self._polls < _MOST_POLLS and polling < _LONGEST_POLLING:
                return False
        return self.wait()

    def get_future(self) -> Future[list[Tensor]]:
        """Done already, because a wait on a future would hold up every rank.

        During backward the stream need not wait until backward ends, which is how DDP overlaps its buckets.
        """
        for post in self._posts:
            self._channel.finish(post)
        if running_backward() == NO_BACKWARD:
            self.wait()
        else:
            torch.autograd.Variable._execution_engine.queue_callback(self.synchronize)
        future: Future[list[Tensor]] = Future()
        future.set_result(self._results)
        return future

    def result(self) -> list[Tensor]:
        """The tensors that it fills."""
        return self._results

    def _source_rank(self) -> int:
        return self._posts[0].peer or 0
