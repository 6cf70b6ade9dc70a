"""The rows of what nccl-tests printed, through whatever a launcher and NCCL's own log have put between them."""

import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

# mpirun tags each write, and a row takes several.
_TAG = re.compile(r"\[[^\s\]]+,\d+\]<std\w+>:")
_DEBUG = re.compile(r"(?:\[[\d\-: ]+\] )?(?<!\S)\S+:\d+:\d+ \[\d+\] (?:\S+ )?NCCL [A-Z]+ .*")
_TEST = re.compile(r"(?<![a-z_])([a-z_]+)_perf(?:_mpi)?\b")
_RANK = re.compile(r"#\s+Rank\s+(\d+)\s+(?:Group\s+(\d+))?.*?\son\s+(\S+)\s+device\s+\d+\s+\[\S+\]\s*(.*)")
# Before a call come its size, count and type, and in some versions the operator and the root.
_CALL = re.compile(r"(?<![\w.])(\d+)\s+\d+\s+(?:u?int\d*|b?float\d*|half|double|char|fp?8\w*)\b")
# After it come the out-of-place time and two bandwidths. Unlike a root, a time has a point or five digits.
_TIME = re.compile(r"(?<![\w.])(\d+\.\d+|[\d.]+e\+\d+|\d{5,})\s+\d+\.\d+\s+\d+\.\d+(?!\S)")


class Row(NamedTuple):
    """One timed call."""

    op: str
    size: int
    microseconds: float
    ranks: int
    nodes: int
    hardware: str


def is_log(text: str) -> bool:
    """By its first line or by its heading, since either may be missing."""
    return bool(re.search(r"#\s+(nThread|size\s.*\balgbw\s+busbw)", text))


def _add_rank(hosts: dict[int, str], line: re.Match[str]) -> None:
    if int(line[2] or 0):
        raise ValueError("its ranks were split into groups that ran at once; run it without NCCL_TESTS_SPLIT")
    if int(line[1]) in hosts:
        raise ValueError(
            f"rank {line[1]} is listed twice, as when a launcher starts copies that do not know of each other; "
            "build nccl-tests with MPI=1, or give each copy's output its own file"
        )
    hosts[int(line[1])] = line[3]


def read_log(text: str, op: str | None, is_op: Callable[[str], object], warn: Callable[[str], None]) -> Iterator[Row]:
    """A file may hold several runs, each with its own list of ranks. `op` holds until the log names a test."""
    if re.search(r"#\s+size\s.*\bcputime", text):
        raise ValueError("it gives the host's time of each call, and not the GPU's; run it without -C")
    hosts: dict[int, str] = {}
    hardware, ranks_are_used = "", False
    untimed: list[int] = []
    awaits_time = False
    last_timed: int | None = None
    unfinished: list[int | None] = []
    for line in _DEBUG.sub("", _TAG.sub(" ", text)).splitlines():
        if (test := _TEST.search(line)) and ("test starting" in line or is_op(test[1])):
            op = test[1]
        elif rank := _RANK.search(line):
            if ranks_are_used:
                unfinished.append(last_timed)
                hosts, ranks_are_used, awaits_time, last_timed = {}, False, False, None
            _add_rank(hosts, rank)
            hardware = rank[4]
        elif "nThread" in line and not ranks_are_used:  # The run before ended without a row.
            hosts = {}
        elif "Avg bus bandwidth" in line:
            awaits_time, last_timed = False, None
        else:
            if call := _CALL.search(line):
                untimed.append(int(call[1]))
            awaits_time |= bool(call)
            if awaits_time and (time := _TIME.search(line, call.end() if call else 0)):
                if op is None:
                    raise ValueError("it does not say which test it is from; name the collective with --op")
                if sorted(hosts) != list(range(len(hosts))) or not hosts:
                    raise ValueError("lines `# Rank ... on HOST` are missing, which count the ranks; give it whole")
                ranks_are_used, awaits_time, last_timed = True, False, untimed.pop()
                yield Row(op, last_timed, float(time[1]), len(hosts), len(set(hosts.values())), hardware)
    if not (ranks_are_used or unfinished):
        raise ValueError("the run ended before its first time; give the output of a finished run")
    for size in (*unfinished, last_timed):
        if size is not None:
            warn(f"a run is cut short after {size} bytes, with no `# Avg bus bandwidth`; its rows so far are used")
    if untimed:
        warn(f"the rows of {', '.join(map(str, untimed[:10]))} bytes have no time, and are left out")
