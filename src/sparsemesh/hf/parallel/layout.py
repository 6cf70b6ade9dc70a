"""The mesh that the trial and `Trainer` get. The ranks of `ep` are neighbours, since they talk the most."""

from torch.distributed.device_mesh import DeviceMesh, init_device_mesh


def make_mesh(device_type: str, dp: int, cp: int, ep: int) -> DeviceMesh:
    """It has no dimension of size 1, so that nothing is spread in name only."""
    sizes = {name: size for name, size in {"dp": dp, "cp": cp, "ep": ep}.items() if size > 1} or {"dp": 1}
    return init_device_mesh(device_type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))


def reader_of(rank: int, cp: int, ep: int) -> int:
    """Its place among the ranks that read different sequences. Those of `cp` count as one."""
    return rank // (cp * ep) * ep + rank % ep
