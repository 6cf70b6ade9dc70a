"""A block's arithmetic: in plain PyTorch, on torch's fused attention, and the Triton kernel that merges results."""
