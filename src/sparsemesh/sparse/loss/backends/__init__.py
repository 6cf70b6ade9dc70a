"""The steps of the loss in plain PyTorch and in Triton. Each gives `masses`, `scores` and `gradients`."""
