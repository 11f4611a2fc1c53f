"""purefit beside its peers, on the same work, in one run. `make bench` starts it."""
