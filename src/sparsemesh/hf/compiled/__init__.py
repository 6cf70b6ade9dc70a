"""Decoder layers under `torch.compile`, for `patch(model, compile=True)`."""
