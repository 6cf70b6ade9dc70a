"""The Triton kernel that joins the results of blocks."""
