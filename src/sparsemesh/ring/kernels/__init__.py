"""The Triton kernel that joins the results of blocks."""

from sparsemesh.interpreter import mend_interpreter

mend_interpreter()
