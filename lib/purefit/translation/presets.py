"""Settings to start from. docs/translation.md compares them with their papers."""

from dataclasses import replace

from purefit.translation.config import ModelConfig, TrainConfig

_MULTI30K = TrainConfig(
    ModelConfig(
        vocabulary=6000,
        width=128,
        heads=4,
        feed_forward=384,
        encoder_layers=4,
        decoder_layers=4,
        norm="pre",
        activation="relu",
        dropout=0.2,
    ),
    steps=19_000,
    batch_tokens=2048,
    max_length=64,
    optimizer="muon",
    learning_rate=5e-3,
    warmup_steps=200,
    decay_steps=19_000,
    weight_decay=0.2,
    r_drop=2.0,
    softmax_samples=2064,  # just over a batch's labels, and whole vectors of 16
    valid_every=1900,
    average_decay=0.999,
    beam=5,
    length_penalty=1.3,
)

_BASE = TrainConfig(
    ModelConfig(),
    steps=100_000,
    batch_tokens=25_000,
    micro_batch_tokens=6400,
    max_length=128,
    learning_rate=(512 * 4000) ** -0.5,
    warmup_steps=4000,
    average_decay=0.9997,
    valid_every=2000,
    keep=5,
    seed=721,
    dataset="wmt14",
)

DEFAULT_PRESET = "multi30k-quick"
PRESETS = {
    "multi30k-quick": replace(
        _MULTI30K,
        model=replace(_MULTI30K.model, encoder_layers=3, decoder_layers=2, feed_forward=512, dropout=0.1),
        steps=2000,
        learning_rate=6e-3,
        warmup_steps=100,
        decay_steps=2000,
        weight_decay=0.5,
        r_drop=0.0,
        average_decay=0.998,
        valid_every=1000,
    ),
    "multi30k": _MULTI30K,
    "wmt14-base": _BASE,
    "wmt14-big": replace(
        _BASE,
        model=ModelConfig(width=1024, heads=16, feed_forward=4096, dropout=0.3),
        steps=300_000,
        learning_rate=(1024 * 4000) ** -0.5,
    ),
}
