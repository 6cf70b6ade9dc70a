"""What the results of all benchmarks have in common. Their tables are the same for the terminal and for the docs."""

from typing import Any, NamedTuple

FORMAT_VERSION = 1
OURS = "sparsemesh"
PHASES = ("forward", "forward_backward")
Record = dict[str, Any]


class Table(NamedTuple):
    """A title, and rows of text of which the first is the heading."""

    title: str
    rows: list[list[str]]

    def markdown(self) -> str:
        """The table with its title above it."""
        heading, *body = self.rows
        rule = ["---", *["---:"] * (len(heading) - 1)]
        return "\n".join([f"{self.title}:", "", *(f"| {' | '.join(row)} |" for row in (heading, rule, *body))])


def verdict(finding: str | None) -> Record:
    """The start of an implementation's record, from what its check found."""
    return {"status": "wrong", "reason": finding} if finding else {"status": "ok"}


def failure(error: Exception) -> Record:
    """The record of a peer that raised."""
    return {"status": "failed", "reason": f"{type(error).__name__}: {error}"[:300]}


def with_spread(timing: Record, digits: int, scale: float = 1) -> str:
    """Such as `1.21 (8%)`. A scale of 1000 gives microseconds."""
    return f"{scale * timing['ms']:.{digits}f} ({timing['spread']:.0%})"


def time_cell(record: Record, digits: int, scale: float = 1) -> str:
    """An implementation's `time`, or why it has none."""
    if "time" in record:
        return with_spread(record["time"], digits, scale)
    return "not timed" if record["status"] == "ok" else str(record["status"])
