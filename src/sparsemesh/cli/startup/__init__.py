"""The folder that `sparsemesh run` puts on PYTHONPATH. Whatever lies here hides a module of the same name."""
