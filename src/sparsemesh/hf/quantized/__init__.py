"""Loading and saving models whose experts stay quantized."""
