"""Sparse attention for any card, in Triton."""
