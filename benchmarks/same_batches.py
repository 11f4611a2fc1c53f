"""Whether our Transformer learns as fast as `nn.Transformer`, when both get the same batches.

In the race of `benchmarks.peers`, ours gets packed batches and the peers get sentences of one length. This
takes as many updates, with ours on both kinds of batch: `python -m benchmarks.same_batches --data FOLDER`.
"""

import contextlib
import dataclasses
import functools
import statistics
from pathlib import Path

import tyro

from benchmarks.peers import stock, training
from purefit.translation import PRESETS, Corpus


class _EnoughError(Exception):
    """Leaves a contestant's endless loop."""


def losses(train, config, batches, updates: int) -> list[float]:
    found: list[float] = []

    def pause(tokens, loss):
        found.append(float(loss))
        if len(found) == updates:
            raise _EnoughError

    with contextlib.suppress(_EnoughError):
        train(config, batches, 1, "cpu", pause)
    return found


def main(data: Path, updates: int = 60) -> None:
    config = dataclasses.replace(training.for_a_race(PRESETS["multi30k-quick"]), precision="fp32")
    corpus = Corpus([data / "multi30k" / f"train.{language}" for language in ("en", "de")])
    packed, by_length = training.make_batches(config, corpus)
    for name, train, batches in (
        ("purefit, packed batches", training.ours, packed),
        ("purefit, the peers' batches", training.ours, by_length),
        ("nn.Transformer, the peers' batches", functools.partial(stock.train, compiled=False), by_length),
    ):
        found = losses(train, config, batches, updates)
        last_round = statistics.fmean(found[-len(batches) :])
        print(f"{name}: {found[-1]:.2f} at the last update, {last_round:.2f} over the last {len(batches)}")


if __name__ == "__main__":
    tyro.cli(main)
