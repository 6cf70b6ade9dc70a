"""The layer's arithmetic in plain PyTorch, Triton and CUDA C++ for Hopper."""
