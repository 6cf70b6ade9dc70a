"""Plain PyTorch, and Triton."""
