"""Settings of Python and of Linux that change no result, for the tests' processes and their children."""

import gc
import os
import re
from contextlib import suppress


def settle():
    """Call it once in each process."""
    # Tracing and importing make far more objects that live than cycles that do not.
    gc.set_threshold(50_000, 20, 20)
    # Loading the families compiles thousands of patterns in turn, again and again.
    re._MAXCACHE = 2**15
    # gloo's thread spins for a lock that the sender holds. So a thread that wakes must not take its waker's core.
    with suppress(AttributeError, OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def with_room(function):
    """`function`, under a frame so large that Python maps one piece of memory for all the frames that follow.

    Its usual pieces hold about a hundred, and a loop at the end of one maps and unmaps the next at every call.
    """

    def call(*arguments):
        return function(*arguments)

    call.__code__ = call.__code__.replace(co_stacksize=2**16)
    return call
