"""Transfers that share links.

A transfer is a fluid. Alone it runs at speed 1, and takes some share of each of its links. Where shares add up to
more than a whole link, the speeds are max-min fair: all rise together, and each stops when one of its links is full.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import simpy

from sparsemesh.sim.mesh.fabric import Link


@dataclass(eq=False)
class _Flow:
    shares: Mapping[Link, float]
    done: simpy.Event
    left: float
    """The seconds that it would still take alone, as of `since`."""
    since: float
    speed: float = 0
    timer: simpy.Event | None = None


def _fair_speeds(flows: Iterable[_Flow], users: Mapping[Link, Iterable[_Flow]]) -> dict[_Flow, float]:
    speeds, settled = dict.fromkeys(flows, 1.0), set()
    demand: dict[Link, float] = defaultdict(float)
    for flow in speeds:
        for link, share in flow.shares.items():
            demand[link] += share
    room = {link: 1.0 for link, wanted in demand.items() if wanted > 1}
    while wanted := {link: room[link] / demand[link] for link in room if demand[link] > 1e-12}:
        lowest = min(wanted.values())
        if lowest >= 1:
            break
        for full in [link for link, speed in wanted.items() if speed <= lowest * (1 + 1e-9)]:
            for flow in users[full]:
                if flow not in settled:
                    settled.add(flow)
                    speeds[flow] = lowest
                    for link in flow.shares.keys() & room.keys():
                        room[link] -= lowest * flow.shares[link]
                        demand[link] -= flow.shares[link]
            del room[full]
    return speeds


class Network:
    """All the transfers under way. Dicts serve as sets, since their order repeats."""

    def __init__(self, env: simpy.Environment) -> None:
        self._env = env
        self._users: dict[Link, dict[_Flow, None]] = defaultdict(dict)
        self._changed: dict[Link, None] = {}
        self.carried: dict[Link, float] = defaultdict(float)
        """The bytes that each link has been given."""

    def transfer(self, loads: Mapping[Link, float], size: float, seconds: float) -> simpy.Event:
        """Put `size` times its load on each link, which would take `seconds` alone. The event is the end."""
        sizes = {link: load * size for link, load in loads.items() if load * size > 0}
        if not sizes:
            return self._env.timeout(seconds)
        shares = {link: each / link.bandwidth / seconds for link, each in sizes.items()}
        flow = _Flow(shares, self._env.event(), seconds, self._env.now)
        for link, each in sizes.items():
            self.carried[link] += each
            self._users[link][flow] = None
        self._change(flow)
        return flow.done

    def _change(self, flow: _Flow) -> None:
        """Share the links out again, once for all that begin or end at this instant."""
        if not self._changed:
            self._env.timeout(0).callbacks.append(lambda _: self._share())
        self._changed |= dict.fromkeys(flow.shares)

    def _share(self) -> None:
        """Only the flows that a change can reach, from link to link, get new speeds."""
        seen, self._changed = self._changed, {}
        links, flows = list(seen), dict[_Flow, None]()
        for link in links:
            for flow in self._users[link]:
                if flow not in flows:
                    flows[flow] = None
                    links += (new := [other for other in flow.shares if other not in seen])
                    seen |= dict.fromkeys(new)
        for flow, speed in _fair_speeds(flows, self._users).items():
            if not math.isclose(speed, flow.speed):
                flow.left = max(flow.left - flow.speed * (self._env.now - flow.since), 0)
                flow.since, flow.speed = self._env.now, speed
                flow.timer = self._env.timeout(flow.left / speed, flow)
                flow.timer.callbacks.append(self._finish)

    def _finish(self, timer: simpy.Event) -> None:
        flow = timer.value
        assert isinstance(flow, _Flow)
        if flow.timer is timer:  # SimPy cannot cancel one that a new speed has outdated.
            for link in flow.shares:
                del self._users[link][flow]
            self._change(flow)
            flow.done.succeed()
