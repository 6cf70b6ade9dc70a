"""The fused Mixture-of-Experts layer."""
