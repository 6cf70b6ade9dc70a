"""A result as a summary, a timeline or a picture."""
