"""The grouped products for Hopper GPUs, in CUDA C++."""
