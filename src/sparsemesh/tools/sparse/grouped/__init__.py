"""The problems, faults, benchmark, tuning jobs and costs of `grouped_sparse_attention`."""
