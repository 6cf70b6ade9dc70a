"""What the Hopper kernels share: CUDA C++ compiled at run time, its launch, and one pipelined grouped GEMM."""
