"""Context parallelism: each rank holds a shard of every sequence."""
