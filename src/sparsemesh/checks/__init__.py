"""Measures of whether an op keeps its promises."""
