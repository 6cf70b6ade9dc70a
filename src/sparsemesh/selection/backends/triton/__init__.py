"""The selector for any GPU, in Triton."""

from sparsemesh.core.interpreter import mend_interpreter

mend_interpreter()
