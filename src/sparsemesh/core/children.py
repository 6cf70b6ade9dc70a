"""Child processes that start quickly and never outlive their parent."""

import fcntl
import multiprocessing
import os
import signal
from collections.abc import Callable, Mapping
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess


def start(
    serve: Callable[..., object], environment: Mapping[str, str], *arguments: object
) -> tuple[BaseProcess, Connection]:
    """Run `serve(pipe, *arguments)` in a child with that environment. Return the child, and our end of the pipe."""
    # A fork of a server that has imported torch starts in milliseconds. It must not have imported Triton, which
    # reads TRITON_INTERPRET as it is imported.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["sparsemesh"])
    try:
        pipe, far_end = context.Pipe()
        with far_end:
            process = context.Process(target=_live, args=(serve, dict(environment), far_end, *arguments), daemon=True)
            process.start()
    except OSError as error:
        raise ValueError(f"cannot start a process ({error}); check TMPDIR, and your limits") from error
    return process, pipe


def kill(process: BaseProcess) -> None:
    """End a child, and whatever it started."""
    assert process.pid is not None
    with suppress(ProcessLookupError):  # It has ended, or has no group of its own yet.
        os.killpg(process.pid, signal.SIGKILL)
    process.kill()


def cause_of_death(status: int) -> str:
    """An exit status in words."""
    return str(signal.strsignal(-status)) if status < 0 else f"exit status {status}"


def _end_with_parent() -> None:
    """Have the kernel kill our group as the parent's pipe closes. A thread could not, if we were stopped or stuck."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    fcntl.fcntl(parent.sentinel, fcntl.F_SETOWN, -os.getpid())
    fcntl.fcntl(parent.sentinel, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(parent.sentinel, fcntl.F_SETFL, os.O_ASYNC)
    if not parent.is_alive():
        os.killpg(0, signal.SIGKILL)


def _live(serve: Callable[..., object], environment: Mapping[str, str], *arguments: object) -> None:
    os.setpgid(0, 0)  # Ctrl-C reaches only the parent, and a kill reaches our own children too.
    _end_with_parent()
    os.dup2(2, 1)  # A library's chatter must not land in the parent's JSON.
    os.environ.clear()
    os.environ.update(environment)
    serve(*arguments)
