"""Checks that users call from their own programs."""
