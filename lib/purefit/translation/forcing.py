"""The log-probability of given translations, by teacher forcing."""

from collections.abc import Sequence

import torch

from purefit import tree
from purefit.nn import Params
from purefit.translation import model as transformer
from purefit.translation import packing
from purefit.translation.config import ModelConfig
from purefit.translation.packing import Pair
from purefit.translation.search import threads
from purefit.translation.search.decoding import mean_probability

MAX_TOKENS = 2048  # in a text that cannot be cut in parts: attention takes memory by the square of its length
_BATCH_TOKENS = 1024


@torch.inference_mode()
def log_probabilities(models: Sequence[tuple[Params, ModelConfig]], pairs: Sequence[Pair]) -> list[float]:
    """Of each target with its end mark, under the ensemble of `models`."""
    found: dict[int, float] = {}
    for batch in threads.by_length([max(pair, key=len) for pair in pairs], _BATCH_TOKENS, workers=1):
        found.update(zip(batch, _of_batch(models, [pairs[index] for index in batch]), strict=True))
    return [found[index] for index in range(len(pairs))]


def _of_batch(models: Sequence[tuple[Params, ModelConfig]], pairs: list[Pair]) -> list[float]:
    batch = packing.make_batch([[pair] for pair in pairs])
    source, target, labels = tree.to_device(batch, models[0][0]["embedding"].device)
    each = [
        transformer.apply(params, config, source, target).log_softmax(-1).gather(2, labels[:, :, None])
        for params, config in models
    ]
    return mean_probability(each)[:, :, 0].double().masked_fill(target.sentences == 0, 0).sum(1).tolist()
