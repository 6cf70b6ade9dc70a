"""Kernel configs, and the choice among them."""
