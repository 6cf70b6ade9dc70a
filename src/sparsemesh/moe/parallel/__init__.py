"""Expert parallelism: the MoE layer with its experts spread over the ranks of a group."""
