"""Scoring and attention for sm_90, in CUDA C++."""
