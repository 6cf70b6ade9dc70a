"""Faults of Triton's interpreter that our kernels meet, and that its compiler does not have."""

from functools import cache
from typing import Any

import triton
import triton.language as tl


@cache
def mend_interpreter() -> None:
    """Call this before defining kernels. Without TRITON_INTERPRET it does nothing."""
    if not triton.knobs.runtime.interpret:
        return
    from triton.runtime import interpreter

    splat, patch_tensor = interpreter.InterpreterBuilder.create_splat, interpreter._patch_lang_tensor

    # A comparison's result is labelled with its operands' type. Spread over a block, a scalar one so becomes integers,
    # which 3.9 refuses as a mask.
    def splat_keeping_truth(builder: Any, block: Any, scalar: Any) -> Any:
        return splat(
            builder, block, interpreter.TensorHandle(scalar.data, tl.int1) if scalar.data.dtype == bool else scalar
        )

    # 3.6 reads a loop's bound by `int` of an array of one, which NumPy refuses from 2.4 on.
    def patch_tensor_with_index(tensor: Any, scope: Any) -> None:
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter.InterpreterBuilder.create_splat = splat_keeping_truth
    interpreter._patch_lang_tensor = patch_tensor_with_index
