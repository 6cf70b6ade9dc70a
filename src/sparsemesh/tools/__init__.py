"""`check`, `bench` and `tune`: one harness for each, and a folder for each op."""
