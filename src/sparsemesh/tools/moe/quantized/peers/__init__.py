"""The serving kernels for quantized experts. Each takes a layer's two matrices, and gives its forward with SwiGLU.

They are called as vLLM 0.26 and Humming 0.1.21 take them, with int32 indices and float32 routing weights.
"""
