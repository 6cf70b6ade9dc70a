"""The harness of the benchmarks: timing, results and tables."""
