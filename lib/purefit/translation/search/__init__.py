"""Beam search and sampling, with a cache of keys and values."""
