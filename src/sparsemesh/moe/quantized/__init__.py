"""Experts' matrices in 8 or 4 bits, laid out as checkpoints have them."""
