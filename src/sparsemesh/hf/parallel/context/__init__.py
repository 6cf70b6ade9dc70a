"""Context parallelism: splitting a model's sequences among ranks."""
