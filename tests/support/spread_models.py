"""Making, spreading and reading back the models of the tests of `load` and `save`."""

import copy

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor

from sparsemesh import hf

needs_packed_shards = pytest.mark.skipif(torch.__version__ < (2, 12), reason="this torch's FSDP2 takes no integers")


def mesh_of(device="cuda", **sizes):
    return init_device_mesh(device, tuple(sizes.values()), mesh_dim_names=tuple(sizes))


def empty_like(stock, **options):
    with torch.device("meta"):
        return type(stock)._from_config(copy.deepcopy(stock.config), **options)


def spread(model, mesh, **options):
    return hf.fully_shard(hf.parallelize(model, mesh) if "ep" in mesh.mesh_dim_names else model, mesh, **options)


def tensors_of(model):
    """Every parameter and buffer, whole. All ranks call this together."""
    named = model.state_dict() | dict(model.named_buffers(remove_duplicate=False))
    return {name: (each.full_tensor() if isinstance(each, DTensor) else each).clone() for name, each in named.items()}


def assert_same_bits(found, expected, whose=""):
    assert found.keys() == expected.keys(), whose
    is_same = {name: each.dtype == found[name].dtype and each.equal(found[name]) for name, each in expected.items()}
    assert [name for name in is_same if not is_same[name]] == [], whose


def gradients(module):
    """Whole. All ranks call this together."""
    grads = {name: each.grad for name, each in module.named_parameters() if each.grad is not None}
    return {name: each.full_tensor() if isinstance(each, DTensor) else each for name, each in grads.items()}


def assert_close(found, expected, whose="", tolerance=1e-4):
    assert found.keys() == expected.keys(), whose
    for name, each in expected.items():
        assert (found[name] - each).norm() <= tolerance * (each.norm() + 1e-3), f"{whose} {name}"
