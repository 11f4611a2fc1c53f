"""Searching several batches side by side. A step's operations are too small to share among threads well."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import torch

from purefit.extend import thread_pool
from purefit.translation.packing import Sentence

Job = TypeVar("Job")
Result = TypeVar("Result")

_MOST_WORKERS = 4  # more would wait for Python's lock
_LEAST_COST = 16  # of a sentence, in positions: its translation takes room however short it is


def most_workers(device: torch.device) -> int:
    return min(torch.get_num_threads(), _MOST_WORKERS) if device.type == "cpu" else 1


def for_each_call(workers: int) -> int:
    """The threads that a call of a network may use. The workers share all of them but their own."""
    return torch.get_num_threads() - workers + 1


def by_length(sources: Sequence[Sentence], budget: int, workers: int) -> Iterator[list[int]]:
    """Indices of sentences of like length, in batches of at most `budget` positions or one sentence.

    The longest come first, and the last batches shrink, so that the workers end together.
    """
    order = sorted(range(len(sources)), key=lambda index: -len(sources[index]))
    costs = [max(len(sources[index]) + 1, _LEAST_COST) for index in order]
    start, left = 0, sum(costs)
    while start < len(order):
        room = budget if workers == 1 else min(budget, max(left // workers, budget // 4))
        end = start + max(1, room // costs[start])
        yield order[start:end]
        start, left = end, left - sum(costs[start:end])


def each(fn: Callable[[Job], Result], jobs: Sequence[Job], workers: int) -> list[Result]:
    """`fn` of each job, with torch's CPU threads shared among them. The longest jobs should come first."""
    if workers < 2:
        return list(map(fn, jobs))
    with thread_pool(workers, torch.get_num_threads() // workers) as pool:
        return list(pool.map(fn, jobs))
