"""Sparse attention's arithmetic in plain PyTorch, Triton and CUDA C++ for Hopper."""
