"""The loss that trains an indexer. The idea is that of the DeepSeek-V3.2 report."""
