"""The steps around the all-to-alls, in plain PyTorch and in Triton. `operators` documents them."""
