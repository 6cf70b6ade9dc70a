"""Ring attention: exact attention over a sequence whose keys and values are spread over ranks."""
