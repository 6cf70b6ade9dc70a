"""The grouped GEMMs for Hopper GPUs, in CUDA C++."""
