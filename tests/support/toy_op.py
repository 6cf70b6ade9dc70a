"""An op that is not the MoE layer, whose configs are slow, wrong, crash or hang on demand.

As a script it tunes itself twice: `toy_op.py FOLDER CONFIGS LENGTHS`, each list with commas.
"""

import json
import os
import signal
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch

from sparsemesh.tools.tune.ranks import join
from sparsemesh.tools.tune.search import Search
from sparsemesh.tuning.lookup import Op, Option

CPU = torch.device("cpu")


class Length(NamedTuple):
    length: int

    @property
    def coordinates(self):
        return (self.length,)

    @property
    def kind(self):
        return None


@dataclass(frozen=True)
class Toy:
    ms: int = 1
    ms_each: int = 0
    """More for each unit of length."""
    ms_on_rank_one: int = 0
    vice: str = ""


TOYS = {
    "quick-start": Toy(ms=1, ms_each=10),
    "steady": Toy(ms=40),
    "lopsided": Toy(ms=1, ms_on_rank_one=100),
    **{vice: Toy(vice=vice) for vice in ("wrong", "raises", "crashes", "hangs", "crashes-on-rank-one", "too-big")},
    **{vice: Toy(vice=vice) for vice in ("asserts-on-device", "spins-on-device")},
}


def _run(toy, shape, device):
    on_rank_one = os.environ.get("RANK") == "1"
    if toy.vice == "crashes" or (toy.vice == "crashes-on-rank-one" and on_rank_one):
        os.kill(os.getpid(), signal.SIGKILL)
    if toy.vice == "too-big" and shape.length > 1:
        raise torch.OutOfMemoryError
    if toy.vice == "asserts-on-device":
        torch._assert_async(torch.zeros((), device=device))
    ms = toy.ms + toy.ms_each * shape.length + toy.ms_on_rank_one * on_rank_one
    if device.type == "cuda":
        torch.cuda._sleep((20_000 if toy.vice == "spins-on-device" else ms) * 10**6)
    else:
        time.sleep(1000 if toy.vice == "hangs" else ms / 1000)


@dataclass(frozen=True)
class ToyJob:
    names: tuple
    lengths: tuple = (1,)
    multi_rank: bool = False

    title: str = "toys"

    def __str__(self):
        return self.title

    @property
    def op(self):
        menu = {name: Option(TOYS[name], lambda shape: True) for name in self.names}
        return Op("toy", "TOY_CONFIG", Length, Toy, {"portable": menu}, lambda *_: self.names[0], lambda *_: None)

    @property
    def probe(self):
        return self

    @property
    def shapes(self):
        return [Length(length) for length in self.lengths]

    @property
    def tokens(self):
        return self.lengths

    def trace(self, name, gpu):
        """It has no Triton kernels."""

    def check(self, name, device):
        if TOYS[name].vice == "raises":
            raise RuntimeError("no such luck")
        return "inaccurate: on purpose" if name in ("wrong", os.environ.get("TOY_WRONG")) else None

    def launches(self, shape, device):
        return {"any": [lambda toy: _run(toy, shape, device)]}


if __name__ == "__main__":
    import toy_op  # Under its own name, so that workers find its classes.

    with join() as ranks:
        torch.__version__ += f"+rank{ranks.rank}" * ranks.rank  # As on a cluster whose machines differ.
        outcomes = []
        for _ in range(2):
            search = Search(Path(sys.argv[1].format(rank=ranks.rank)), CPU, 20, lambda *_: None, ranks=ranks)
            search.run([toy_op.ToyJob(tuple(sys.argv[2].split(",")), tuple(map(int, sys.argv[3].split(","))))])
            outcomes += [[found.config, found.status] for found in search.tuned]
    os.write(1, json.dumps(outcomes).encode() + b"\n")
