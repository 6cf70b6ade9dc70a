"""Spreading a model over a mesh, and loading, clipping and saving it there."""
