"""A run's batches from its tokenised corpora, described so that the run's folder refuses other data."""

import dataclasses
import warnings
from collections.abc import Callable, Sequence
from fractions import Fraction

import numpy as np

import purefit as pf
from purefit.errors import ConfigError
from purefit.extend import printable
from purefit.translation import mixing, packing
from purefit.translation.config import TrainConfig
from purefit.translation.corpus import cache
from purefit.translation.corpus.corpus import Corpus

_SAMPLE, _MOST_UNKNOWN = 1000, 0.01  # pairs to look at, and a share of their tokens


def check_weights(corpora: Sequence[Corpus]) -> None:
    if not corpora or not all(isinstance(one, Corpus) for one in corpora):
        raise ConfigError("train needs a Corpus, or a list of at least one")
    if len({one.weight is None for one in corpora}) > 1:
        raise ConfigError("give every corpus a weight, or none of them")


def warn_of_unknown_text(pairs: cache.TokenPairs, unknown: int | None) -> None:
    """A user's own tokenizer may have been learnt on other languages."""
    if unknown is None or not pf.distributed.is_main():
        return
    sample = [pairs[index] for index in range(0, len(pairs), -(-len(pairs) // _SAMPLE))]
    for name, side in zip(("source", "target"), zip(*sample, strict=True), strict=True):
        if (share := np.mean(np.concatenate(side) == unknown)) > _MOST_UNKNOWN:
            warnings.warn(f"{share:.0%} of the {name} tokens are the tokenizer's unknown token", stacklevel=1)


def batches(
    config: TrainConfig,
    corpora: Sequence[Corpus],
    pairs: Sequence[cache.TokenPairs],
    report: Callable[[str], None],
) -> pf.data.Batches:
    """`pairs` has each corpus's tokens."""
    return _single(config, pairs[0], report) if len(pairs) == 1 else _mixed(config, corpora, pairs, report)


def _single(config: TrainConfig, pairs: cache.TokenPairs, report: Callable[[str], None]) -> pf.data.Batches:
    layout = pairs.layout(config.max_length, config.batch_tokens)
    packed = packing.batches(pairs, layout, config.batch_tokens, config.part_tokens, seed=config.seed)
    epoch = f"{packed.batches.per_epoch:,} steps an epoch, {packed.padding:.1%} padding"
    report(f"{len(pairs):,} pairs{cache.describe_dropped(pairs.dropped)}; {epoch}")
    return dataclasses.replace(
        packed.batches, describe=lambda: {"pairs": len(pairs), "fingerprint": pairs.fingerprint}
    )


def _mixed(
    config: TrainConfig,
    corpora: Sequence[Corpus],
    pairs: Sequence[cache.TokenPairs],
    report: Callable[[str], None],
) -> pf.data.Batches:
    # Exact fractions of the numbers as they are written, so that 0.1 to 0.3 is the same run as 1 to 3.
    weights = [Fraction(str(x.weight or len(one))) for x, one in zip(corpora, pairs, strict=True)]
    shares = [weight / sum(weights) for weight in weights]
    sizes = np.concatenate([one.sizes for one in pairs])
    lengths = packing.row_lengths(sizes, config.max_length, config.batch_tokens)
    layouts = [one.packed(lengths) for one in pairs]
    packed = mixing.batches(pairs, layouts, shares, config.batch_tokens, config.part_tokens, seed=config.seed)
    for corpus, one, share in zip(corpora, pairs, shares, strict=True):
        counts = f"{len(one):,} pairs{cache.describe_dropped(one.dropped)}"
        report(printable(f"{corpus.paths[0]}: {counts}; {float(share):.1%} of what is trained on"))
    report(f"{packed.padding:.1%} padding")
    described = [
        {"pairs": len(one), "fingerprint": one.fingerprint, "share": str(share)}
        for one, share in zip(pairs, shares, strict=True)
    ]
    return dataclasses.replace(packed.batches, describe=lambda: {"corpora": described})
