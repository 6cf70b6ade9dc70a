"""Which config a kernel runs with: tuning tables, and the choice among their rows. Nothing here knows any op."""
