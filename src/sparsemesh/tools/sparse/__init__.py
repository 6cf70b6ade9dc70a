"""Sparse attention's gate, benchmark and tuning jobs."""
