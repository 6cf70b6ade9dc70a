"""The benchmarks and the simulated costs of LoRA on the experts."""
