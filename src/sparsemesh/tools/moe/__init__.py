"""The MoE layer's gate, benchmark and tuning jobs."""
