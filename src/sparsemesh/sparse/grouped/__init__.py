"""Sparse attention with grouped-query heads, and separate keys and values."""
