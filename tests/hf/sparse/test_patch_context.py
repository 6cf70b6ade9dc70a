"""Patched models across `cp`, against stock transformers on one device."""

import family_table
import pytest
import torch.distributed as dist
from context_steps import TOLERANCE, across, batches, for_training, largest_error, on_one_device
from forked import needs_fork, torchrun
from sparse_models import GROUPED_MODELS, MODELS, build
from torch.distributed.device_mesh import init_device_mesh

from sparsemesh import hf

pytestmark = [needs_fork, pytest.mark.usefixtures("plain_cpu")]


def _rank(cases):
    dist.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (3,), mesh_dim_names=("cp",))
    with pytest.raises(ValueError, match=r"unless sparsemesh\.hf\.patch comes first"):
        hf.parallelize(build("deepseek_v32"), mesh)
    errors = {}
    for kind, (model, expected) in cases.items():
        hf.parallelize(model, mesh)
        if kind in ("deepseek_v4", "glm_moe_dsa", "kolibri1_1"):
            model.gradient_checkpointing_enable({"use_reentrant": False})
        for name, (batch, _) in batches(model).items():
            errors[kind, name] = largest_error(across(model, batch, mesh), expected[name])
    dist.destroy_process_group()
    return errors


@pytest.mark.families
def test_every_family_gives_one_devices_loss_and_gradients():
    models = {kind: for_training(build(kind)) for kind in (*MODELS, *GROUPED_MODELS)}
    # Stock's Kolibri selects wrongly with padding on the right. test_patch_grouped.py holds ours to unpadded rows.
    oracles = {kind: hf.patch(model) if kind == "kolibri1_1" else model for kind, model in models.items()}
    expected = {kind: on_one_device(model) for kind, model in oracles.items()}
    errors = torchrun(3, _rank, {kind: (hf.patch(model), expected[kind]) for kind, model in models.items()})[0]
    assert {kind for kind, _ in errors} == set(models)
    assert not {case: error for case, error in errors.items() if not error[0] <= TOLERANCE}
    for column in (family_table.SPARSE, family_table.CP):
        family_table.hold(column, dict.fromkeys(models, True))
