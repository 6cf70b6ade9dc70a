"""Exact, repeatable selection of the best scores in each row, and of the pools of tokens that they stand for."""
