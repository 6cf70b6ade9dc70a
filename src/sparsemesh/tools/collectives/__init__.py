"""The gate and the benchmark of `torch.distributed`'s collectives."""
