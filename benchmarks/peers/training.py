"""Training a preset's model: the step of `purefit train` beside `nn.Transformer` and Flax.

All have the same dropout sites, label smoothing and Adam. Ours gets the packed batches that training draws,
and also keeps its moving average, its check for NaN and its deterministic kernels. The peers get the best
case of length-sorted batches: one shape, of targets that all have the median length. Those are easier
to predict, so the losses of a race cannot be compared; `benchmarks/same_batches.py` compares them.
"""

import dataclasses
import functools
import importlib
import itertools
import statistics
import tempfile
from pathlib import Path

import purefit as pf
from benchmarks.peers import stock
from benchmarks.peers.turns import Contestant
from purefit.translation import Corpus, Tokenizer, TrainConfig, packing, training
from purefit.translation.corpus import cache

BATCHES = 8


def ours(config, batches, steps, device, pause):
    state, step = training.first_state(config, device), training.compiled_step(config)
    feed = itertools.cycle([(pf.tree.to_device(one, device), stock.real_tokens(one)) for one in batches])
    while True:
        tokens = 0
        for batch, count in itertools.islice(feed, steps):
            state, logs = step(state, batch)
            tokens += count
        pause(tokens, logs["loss"])


def flax(*args):
    importlib.import_module("benchmarks.peers.flax_transformer").train(*args)  # only its process loads JAX


def make_batches(config: TrainConfig, corpus: Corpus) -> tuple[list, list[packing.Batch]]:
    """Packed batches, and batches of the same budget from the middle by length."""
    tokenizer = Tokenizer.from_pairs(corpus, config.model.vocabulary)
    with tempfile.TemporaryDirectory() as folder:
        stored = cache.CorpusCache(corpus, Path(folder)).pairs(tokenizer, config.max_length)
        pairs, layout = list(stored), stored.layout(config.max_length, config.batch_tokens)
    packed = packing.batches(pairs, layout, config.batch_tokens, config.part_tokens, seed=0).batches
    length = statistics.median_high(max(map(len, pair)) for pair in pairs)
    alike = itertools.cycle([pair] for pair in pairs if len(pair[1]) == length and len(pair[0]) <= length)
    rows, lengths = config.batch_tokens // (length + 1), (length + 1, length + 1)
    by_length = [packing.make_batch(list(itertools.islice(alike, rows)), lengths) for _ in range(BATCHES)]
    return list(itertools.islice(packed, BATCHES)), by_length


def flops_per_token(config: TrainConfig) -> int:
    """Of the weights' products, forward and backward, for one target token and one source token."""
    model, feed_forward = config.model, 2 * config.model.feed_forward
    encoder, decoder = 4 * model.width + feed_forward, 8 * model.width + feed_forward
    return (
        6 * model.width * (model.encoder_layers * encoder + model.decoder_layers * decoder + model.vocabulary)
    )


def for_a_race(config: TrainConfig) -> TrainConfig:
    """With the peers' optimizer and loss, and a warm-up so short that a few turns show the loss fall."""
    rate = min(config.learning_rate / 4, 1e-3)
    plain = {"optimizer": "adam", "decay_steps": None, "softmax_samples": None, "r_drop": 0.0}
    return dataclasses.replace(config, **plain, warmup_steps=10, learning_rate=rate)


def contestants(
    config: TrainConfig, corpus: Corpus, device: str, steps: int, precisions: dict[str, list[str]]
) -> list[Contestant]:
    """`precisions` lists those to enter for each of "purefit", "eager", "compiled", "Flax" and "notebook"."""
    config = for_a_race(config)
    packed, by_length = make_batches(config, corpus)
    kinds = {
        "purefit": ("purefit", ours, True),
        "eager": ("nn.Transformer, eager", functools.partial(stock.train, compiled=False), False),
        "compiled": ("nn.Transformer, compiled", functools.partial(stock.train, compiled=True), True),
        "Flax": ("Flax", flax, True),
        "notebook": ("notebook loop", stock.train_as_in_a_notebook, False),
    }
    found = []
    for kind, entered in precisions.items():
        name, train, compiles = kinds[kind]
        for precision in entered:
            settled, batches = (
                dataclasses.replace(config, precision=precision),
                packed if train is ours else by_length,
            )
            work = functools.partial(train, settled, batches, steps, device)
            found.append(Contestant(f"{name}, {precision}", work, precision, compiles))
    return found
