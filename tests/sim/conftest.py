import pytest

from sparsemesh.sim import Topology

DEVICE = {
    "name": "toy",
    "memory": "64 MiB",
    "memory_bandwidth": "100 GB/s",
    "matmul_16bit": "4 TFLOP/s",
    "matmul_32bit": "1 TFLOP/s",
    "attention": "2 TFLOP/s",
    "launch": "0 s",
}
LEVEL = {"members": 4, "bandwidth": "1 GB/s", "latency": "1 us"}


@pytest.fixture(autouse=True)
def _as_users_run_it(plain_cpu):
    pass


@pytest.fixture
def toy():
    """Machines of round figures, whose times can be worked out by hand. Each argument changes one level."""

    def make(*levels, **device):
        levels = [LEVEL | {"name": f"level {depth}"} | each for depth, each in enumerate(levels or [{}])]
        library = {"copy_bandwidth": "1e9 TB/s"}
        document = {"format": 1, "name": "toy", "device": DEVICE | device, "levels": levels, "library": library}
        return Topology.model_validate(document)

    return make
