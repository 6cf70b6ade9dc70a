"""The harness of the offline tuner, which serves any op."""
