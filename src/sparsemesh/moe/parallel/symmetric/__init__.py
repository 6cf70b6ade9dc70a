"""The transport whose kernels read and write the peers' memory themselves."""
