"""The Triton kernel that merges the results of blocks."""

from sparsemesh.core.interpreter import mend_interpreter

mend_interpreter()
