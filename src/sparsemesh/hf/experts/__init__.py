"""`fused_moe` as transformers' experts implementation."""
