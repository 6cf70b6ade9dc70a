"""Quantized experts in the tools: random ones, their gate, and their benchmarks."""
