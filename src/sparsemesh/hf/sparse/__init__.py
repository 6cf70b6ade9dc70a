"""`patch`, for models with sparse attention."""
