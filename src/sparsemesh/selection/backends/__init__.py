"""The selector's kernels, in Triton and in CUDA C++ for Hopper."""
