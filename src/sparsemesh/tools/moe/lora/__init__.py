"""The benchmarks of LoRA on frozen experts."""
