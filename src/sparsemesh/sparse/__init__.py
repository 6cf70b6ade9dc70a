"""Sparse attention: pooling and scoring keys, and attending to those that were selected."""
