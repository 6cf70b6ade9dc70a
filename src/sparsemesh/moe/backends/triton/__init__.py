"""The Triton kernels of the MoE layer, each beside its launcher. `passes` strings them together."""

from sparsemesh.core.interpreter import mend_interpreter

mend_interpreter()
