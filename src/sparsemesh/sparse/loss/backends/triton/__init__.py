"""The loss for any GPU, in Triton."""
