"""Each step is one launch."""

from sparsemesh.core.interpreter import mend_interpreter

mend_interpreter()
