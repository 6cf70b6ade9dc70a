"""The trial's training step in the simulator, for each way to split a machine's ranks."""
