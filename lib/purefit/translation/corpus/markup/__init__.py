"""Corpora that are published as XML, SGML or text among tags."""
