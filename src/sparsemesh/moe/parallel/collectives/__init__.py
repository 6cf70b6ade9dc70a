"""Dispatch and combine on `all_to_all_single`: a plan, and the few kernels on either side of the transfers."""
