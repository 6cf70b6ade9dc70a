"""Grouped-query sparse attention for any GPU, in Triton."""
