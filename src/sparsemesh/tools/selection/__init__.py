"""The selector's gate, benchmark and tuning jobs."""
