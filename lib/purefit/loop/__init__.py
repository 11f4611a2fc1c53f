"""`train`, and its hooks."""
