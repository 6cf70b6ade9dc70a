"""The selector for any card, in Triton."""

from sparsemesh.interpreter import mend_interpreter

mend_interpreter()
