"""`fit`, `evaluate` and `predict`: the loop with hooks."""
