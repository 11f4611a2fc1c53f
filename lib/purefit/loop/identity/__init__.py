"""Whether a start belongs to the run in a folder."""
