"""The grouped products for Hopper cards, in CUDA C++."""
