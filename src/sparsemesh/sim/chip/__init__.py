"""Kernels that run on the processing elements of a chiplet accelerator. See docs/reference/chips.md."""
