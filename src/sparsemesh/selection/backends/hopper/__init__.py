"""The selector for Hopper GPUs: one launch, with a cluster of thread blocks for each row."""
