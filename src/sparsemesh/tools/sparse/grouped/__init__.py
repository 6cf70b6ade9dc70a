"""The problems, faults, benchmark and costs of `grouped_sparse_attention`."""
