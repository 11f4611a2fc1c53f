"""Plumbing, and torch's private names. Nothing here is public."""
