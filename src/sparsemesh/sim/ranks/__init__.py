"""Making a thread pass for one process of a `torch.distributed` job."""
