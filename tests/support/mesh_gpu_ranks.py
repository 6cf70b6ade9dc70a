"""What the four ranks of `tests/hf/parallel/test_gpu.py` run. A case that raises does not stop the others."""

import copy
import time
import traceback
from functools import partial

import torch
from context_steps import across, batches, for_training, largest_error, on_one_device
from example_runs import act_as_torchrun
from families import tiny
from sparse_models import GROUPED_MODELS, MODELS, build
from spread_models import mesh_of
from trainer_runs import FIRST, train, train_and_resume

from sparsemesh import hf

FAMILIES = {"gpt_oss": {"sliding_window": 5}, "qwen3_5_moe": {}, "qwen3_vl_moe": {}}
SPARSE = (*MODELS, *GROUPED_MODELS)
DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16}


def _context(family, dtype, mesh, device):
    """For each kind of batch, the largest error across `cp`, and that of one device in the same dtype."""
    # Every token takes every expert, so that rounding cannot change its choice.
    model = for_training(tiny(family, num_experts_per_tok=4, **FAMILIES[family])).to(DTYPES[dtype])
    exact = on_one_device(copy.deepcopy(model).float())
    stock = on_one_device(model.to(device))
    hf.parallelize(model, mesh)
    found = {kind: across(model, batch, mesh) for kind, (batch, _) in batches(model).items()}
    yield dtype, {kind: [largest_error(each[kind], exact[kind]) for each in (found, stock)] for kind in exact}


def _sparse(family, mesh, device):
    """For each kind of batch, the largest error across `cp` against the patched model on the CPU."""
    model = hf.patch(for_training(build(family)))
    exact = on_one_device(copy.deepcopy(model))
    hf.parallelize(model.to(device), mesh)
    found = {kind: across(model, batch, mesh) for kind, (batch, _) in batches(model).items()}
    yield "sparse", {kind: largest_error(found[kind], exact[kind]) for kind in exact}


def _in_bfloat16(folder, **options):
    yield "bfloat16", train("SFTTrainer", str(folder / "bfloat16"), FIRST, bf16=True, **options)


def run_cases(folder, rank):
    act_as_torchrun(rank.device)
    mesh, options = mesh_of(rank.device.type, cp=4), {"use_cpu": rank.device.type == "cpu"}
    cases = [(family, partial(_context, family, dtype, mesh, rank.device)) for family in FAMILIES for dtype in DTYPES]
    cases += [(kind, partial(train_and_resume, kind, folder / kind, **options)) for kind in ("Trainer", "SFTTrainer")]
    _tell(rank, [*cases, ("SFTTrainer", partial(_in_bfloat16, folder, **options))])


def run_sparse_cases(rank):
    mesh = mesh_of(rank.device.type, cp=4)
    _tell(rank, [(family, partial(_sparse, family, mesh, rank.device)) for family in SPARSE])


def _tell(rank, cases):
    """A key and a result for each run, and a traceback for a case that raised."""
    torch.backends.cudnn.allow_tf32 = False
    for name, case in cases:
        rank.begin(name)
        start = time.monotonic()
        try:
            for run, result in case():
                rank.tell(((name, run), result))
        except Exception:
            rank.tell(((name, "raised"), traceback.format_exc()))
        rank.tell(((name, "seconds"), round(time.monotonic() - start, 1)))
