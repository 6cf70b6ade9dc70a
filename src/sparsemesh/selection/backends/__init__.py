"""The selector's kernels, in Triton and in CUDA C++ for Hopper. `reference` serves as its torch backend."""
