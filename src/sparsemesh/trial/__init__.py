"""The same model trained twice on the same text: on stock experts, and on ours, alone or across a mesh."""
