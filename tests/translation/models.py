"""Small models with random weights, and what they give by a plain, full pass."""

import dataclasses

import torch

import purefit as pf
from purefit.translation import PRESETS, ModelConfig, Tokenizer, Translator, packing
from purefit.translation import model as transformer

SMALL = ModelConfig(vocabulary=30, width=16, heads=4, feed_forward=24, encoder_layers=2, decoder_layers=2)
TOKENIZER = Tokenizer.train(["a dog"], 259)  # of single bytes


def random_params(config, dtype=torch.float32, seed=0):
    generator = torch.Generator().manual_seed(seed)
    params = transformer.init(pf.random.key(seed), config)  # with noise, so that no bias is zero
    return pf.tree.cast(
        pf.tree.map(lambda x: x + torch.randn(x.shape, generator=generator) / 10, params), dtype
    )


def small_translator(dtype=torch.float32, seed=0, **settings):
    model = dataclasses.replace(SMALL, vocabulary=len(TOKENIZER), **settings)
    config = dataclasses.replace(PRESETS["multi30k-quick"], model=model)
    return Translator(random_params(model, dtype, seed), config, TOKENIZER)


def full_pass(params, config, pairs):
    """Log-probabilities `[pairs, positions, vocabulary]`, after BOS and after each token of the targets."""
    batch = packing.make_batch([[pair] for pair in pairs])
    return transformer.apply(params, config, batch.source, batch.target).log_softmax(-1)
