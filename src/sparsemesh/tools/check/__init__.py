"""The harness of the gates: measures of whether an op keeps its promises."""
