"""Timing calls in rounds, in which the variants take turns."""

import math
from collections.abc import Callable, Mapping
from typing import TypeAlias

from purefit.benchmarking.calls import Call, wait

Clock: TypeAlias = Callable[[], float]

MOST_ROUNDS, FEWEST_ROUNDS = 20, 3
_MOST_CALLS = 1_000_000  # ends the search on a clock that does not move


def time_calls(call: Call, number: int, clock: Clock) -> float:
    """The seconds that `number` calls take in all. The device is waited for after the last alone."""
    wait(None)
    start = clock()
    for _ in range(number - 1):
        call()
    result = call()
    wait(result)
    del result  # the other calls paid for freeing theirs too
    return clock() - start


def estimate(call: Call, length: float, clock: Clock) -> float:
    """Roughly the seconds of one call, from enough calls to fill a quarter of `length`."""
    number = 1
    while (elapsed := time_calls(call, number, clock)) < length / 4 and number < _MOST_CALLS:
        number *= 4
    return max(elapsed, 1e-9) / number


def plan(
    variants: Mapping[str, Call], rounds: int | None, calls: int | None, seconds: float, clock: Clock
) -> tuple[int, dict[str, int]]:
    """The number of rounds and each variant's calls a round, so that each runs for about `seconds`."""
    if rounds is not None and calls is not None:
        return rounds, dict.fromkeys(variants, calls)
    length = seconds / (rounds or MOST_ROUNDS)
    costs = {name: estimate(call, length, clock) for name, call in variants.items()}
    numbers = {name: calls or min(max(round(length / cost), 1), _MOST_CALLS) for name, cost in costs.items()}
    longest = max(costs[name] * numbers[name] for name in variants)
    return rounds or min(max(math.ceil(seconds / longest), FEWEST_ROUNDS), MOST_ROUNDS), numbers


def interleave(
    variants: Mapping[str, Call], rounds: int, numbers: Mapping[str, int], clock: Clock
) -> dict[str, list[float]]:
    """Each variant's seconds a call, in each round. A machine that slows down slows all of them alike."""
    names = list(variants)
    times: dict[str, list[float]] = {name: [] for name in names}
    for index in range(rounds):
        first = index % len(names)  # no variant always goes first
        for name in names[first:] + names[:first]:
            times[name].append(time_calls(variants[name], numbers[name], clock) / numbers[name])
    return times
