"""Expert parallelism's gate and benchmark."""
