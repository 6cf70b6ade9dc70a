"""A check that is told to stop still says what it has found."""

import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager

INTERRUPTED = "the check was interrupted"


@contextmanager
def interruptible() -> Iterator[Callable[[], None]]:
    """A scheduler's SIGTERM is as Ctrl-C. It may come twice, and must not cut the cleaning up or the table.

    So only the first counts, and none once the function that this gives has been called.
    """
    is_running = True

    def finish() -> None:
        nonlocal is_running
        is_running = False

    def interrupt(*_: object) -> None:
        if is_running:
            finish()
            raise KeyboardInterrupt

    before = signal.signal(signal.SIGTERM, interrupt)
    try:
        yield finish
    finally:
        signal.signal(signal.SIGTERM, before)
