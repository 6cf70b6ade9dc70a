"""Tuning tables, made up."""

from sparsemesh.core.devices import TYPICAL_GPUS
from sparsemesh.moe import menu as moe
from sparsemesh.moe.configs import MoEShape
from sparsemesh.moe.menu import FORWARD
from sparsemesh.selection import menu as selection
from sparsemesh.sparse import menu as sparse
from sparsemesh.tuning.lookup import Op

H100 = TYPICAL_GPUS["sm_90"]
OPS = [each for menu in (moe, selection, sparse) for each in vars(menu).values() if isinstance(each, Op)]


def shape(rows, experts=16, model_width=2048, expert_width=768, element_size=2):
    return MoEShape(rows, experts, model_width, expert_width, element_size)


def row(sizes, config, gpu=H100.name):
    return {
        "problem": "made up",
        "shape": sizes._asdict(),
        "config": config,
        "ms": {"even": 1.5},
        "machine": {"card": gpu},
    }


def write(folder, *rows, gpu=H100, op=FORWARD, multi_rank=False):
    file = op.table_file(folder, gpu)
    file.update(lambda table: table.rows(multi_rank).extend(rows))
    return file
