"""To spare the host, a call is recorded as allocations and launches, which like calls replay on their own tensors."""
