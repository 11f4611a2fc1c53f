"""Many runs as one: a sweep's state has one row for each member, and its step is a vmapped step."""

from purefit.sweep.ensembles import ensemble
from purefit.sweep.members import grid, init, member, select, size, stack
from purefit.sweep.results import Summary, curves, history, summary
from purefit.sweep.running import batches, vmap

__all__ = [
    "Summary",
    "batches",
    "curves",
    "ensemble",
    "grid",
    "history",
    "init",
    "member",
    "select",
    "size",
    "stack",
    "summary",
    "vmap",
]
