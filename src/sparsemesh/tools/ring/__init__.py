"""Ring attention's gate and benchmark."""
