"""The Triton kernels of the MoE layer, each beside its launcher. `steps` makes a backend of them."""

from sparsemesh.core.interpreter import mend_interpreter

mend_interpreter()
