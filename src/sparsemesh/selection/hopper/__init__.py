"""The selector for Hopper cards: one launch, with a cluster of thread blocks for each row."""
