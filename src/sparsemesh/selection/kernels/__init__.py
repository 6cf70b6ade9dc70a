"""The selector for any card, in Triton."""
