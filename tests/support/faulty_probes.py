"""Probes that go wrong inside a gate's worker, which must be able to import them."""

import os
import signal
import time
from types import SimpleNamespace

from sparsemesh.selection.menu import SELECT
from sparsemesh.tools.selection.probe import DIFFERS, SelectProbe


class Vices:
    """Each config does what it is called."""

    op = SimpleNamespace(name="toy")

    def __str__(self):
        return "toys"

    def trace(self, name, gpu):
        """It has no kernels."""

    def check(self, name, device):
        if name == "crashes":
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(1000 * (name == "hangs"))
        return "inaccurate" if name == "wrong" else None


class OnACrampedGPU(SelectProbe):
    """The driver refuses clusters of 16, as on a slice of an H100. The other configs are right."""

    lack = "room for a cluster of blocks"

    def trace(self, name, gpu):
        """Nothing is launched."""

    def _compare(self, name, device):
        from triton import OutOfResources

        if SELECT.configs[name].hopper and SELECT.configs[name].blocks == 16:
            raise OutOfResources(1, 0, self.lack)
        return DIFFERS if self.red_arm else None


class ShortOfSharedMemory(OnACrampedGPU):
    lack = "shared memory"
