"""`bench model`: whole jobs on one transformers model, with a module for each."""
