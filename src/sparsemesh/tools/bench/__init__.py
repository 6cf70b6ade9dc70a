"""Benchmarks: one harness, the workloads, the peers and the reports."""
