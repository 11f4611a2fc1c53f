"""The encoder-decoder of "Attention Is All You Need" (Vaswani et al., 2017), as pure functions."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from purefit import losses, nn, random, tree
from purefit.losses import Loss, LossFn
from purefit.nn import KeysValues, Params
from purefit.random import Key
from purefit.translation import shortlist
from purefit.translation.config import ModelConfig
from purefit.translation.packing import PAD, Batch, Rows
from purefit.tree import Tree


def init(key: Key, config: ModelConfig) -> Params:
    """Fresh parameters, on the device of `key`. One embedding serves source, target and output."""
    width, device = config.width, key.device

    def layer(key: Key, *, cross: bool) -> Params:
        keys = random.split(key, 3)
        blocks = {"self_attention": nn.init_self_attention(keys[0], width)}
        if cross:
            blocks["cross_attention"] = nn.init_cross_attention(keys[1], width)
        blocks["feed_forward"] = nn.init_feed_forward(keys[2], width, config.feed_forward)
        return {name: {**block, "norm": nn.init_layer_norm(width, device)} for name, block in blocks.items()}

    def stack(key: Key, depth: int, *, cross: bool) -> Params:
        final = {"norm": nn.init_layer_norm(width, device)} if config.norm == "pre" else {}
        return {"layers": [layer(layer_key, cross=cross) for layer_key in random.split(key, depth)], **final}

    keys = random.split(key, 3)
    return {
        # Small enough that the first logits, which the same matrix makes, are close to uniform.
        "embedding": random.normal(keys[0], (config.vocabulary, width)) * (0.5 * width**-0.5),
        "encoder": stack(keys[1], config.encoder_layers, cross=False),
        "decoder": stack(keys[2], config.decoder_layers, cross=True),
    }


class _Residual(NamedTuple):
    """What surrounds each block: a norm before or after, dropout, and the skip connection."""

    config: ModelConfig
    keys: list[Key]  # one for each dropout still to come; none outside training

    def drop(self, x: Tensor) -> Tensor:
        return random.dropout(self.keys.pop(), x, self.config.dropout) if self.keys else x

    def enter(self, block: Params, x: Tensor) -> Tensor:
        return nn.layer_norm(block["norm"], x) if self.config.norm == "pre" else x

    def leave(self, block: Params, x: Tensor, branch: Tensor) -> Tensor:
        x = x + self.drop(branch)
        return x if self.config.norm == "pre" else nn.layer_norm(block["norm"], x)

    def feed_forward(self, block: Params, x: Tensor) -> Tensor:
        return self.leave(block, x, nn.feed_forward(block, self.enter(block, x), self.config.activation))


def _placed(vectors: Tensor, rows: Rows, residual: _Residual) -> Tensor:
    """The first layer's input, from the tokens' rows of the embedding."""
    width = vectors.shape[-1]
    x = vectors.view(*rows.tokens.shape, width) * width**0.5
    return residual.drop(x + nn.sinusoidal_positions(rows.positions, width, x.dtype))


def _same_sentence(queries: Rows, keys: Rows) -> Tensor:
    return queries.sentences[:, :, None] == keys.sentences[:, None, :]  # [rows, queries, keys]


def _residual(config: ModelConfig, keys: Key | None) -> _Residual:
    return _Residual(config, [] if keys is None else list(keys))


def _embed_both(
    table: Tensor, config: ModelConfig, source: Rows, target: Rows, keys: Key | None
) -> tuple[Tensor, Tensor]:
    residual = _residual(config, keys)
    # One look-up, since the gradient of each is as large as the table.
    sides = source.tokens, target.tokens
    vectors = functional.embedding(torch.cat([side.flatten() for side in sides]), table)
    x, y = vectors.split([side.numel() for side in sides])
    return _placed(x, source, residual), _placed(y, target, residual)


def _encoder_layer(layer: Params, config: ModelConfig, x: Tensor, mask: Tensor, keys: Key | None) -> Tensor:
    residual, block = _residual(config, keys), layer["self_attention"]
    x = residual.leave(block, x, nn.self_attention(block, residual.enter(block, x), config.heads, mask)[0])
    return residual.feed_forward(layer["feed_forward"], x)


def _decoder_layer(
    layer: Params,
    config: ModelConfig,
    x: Tensor,
    memory: Tensor,
    own_mask: Tensor,
    memory_mask: Tensor,
    keys: Key | None,
) -> Tensor:
    residual, block = _residual(config, keys), layer["self_attention"]
    attended, _ = nn.self_attention(block, residual.enter(block, x), config.heads, own_mask)
    x = residual.leave(block, x, attended)

    block = layer["cross_attention"]
    read = nn.project_memory(block, memory, config.heads)
    x = residual.leave(block, x, nn.cross_attention(block, residual.enter(block, x), read, memory_mask))
    return residual.feed_forward(layer["feed_forward"], x)


def _normed(norm: Params | None, x: Tensor) -> Tensor:
    return x if norm is None else nn.layer_norm(norm, x)


def _memory(encoder: Params, config: ModelConfig, x: Tensor, source: Rows, keys: Key | None) -> Tensor:
    mask = _same_sentence(source, source)
    for index, layer in enumerate(encoder["layers"]):
        x = _encoder_layer(layer, config, x, mask, _layer_keys(keys, index, 2))
    return _normed(encoder.get("norm"), x)


def _layer_keys(keys: Key | None, index: int, count: int) -> Key | None:
    return None if keys is None else keys[count * index : count * (index + 1)]


def _hidden(params: Params, config: ModelConfig, source: Rows, target: Rows, key: Key | None) -> Tensor:
    embedding_keys = encoder_keys = decoder_keys = None
    if key is not None:
        counts = [2, 2 * config.encoder_layers, 3 * config.decoder_layers]  # one key for each dropout
        embedding_keys, encoder_keys, decoder_keys = random.split(key, sum(counts)).split(counts)
    x, y = _embed_both(params["embedding"], config, source, target, embedding_keys)
    memory = _memory(params["encoder"], config, x, source, encoder_keys)
    causal = target.positions[:, :, None] >= target.positions[:, None, :]
    masks = _same_sentence(target, target) & causal, _same_sentence(target, source)
    for index, layer in enumerate(params["decoder"]["layers"]):
        y = _decoder_layer(layer, config, y, memory, *masks, _layer_keys(decoder_keys, index, 3))
    return _normed(params["decoder"].get("norm"), y)


def apply(params: Params, config: ModelConfig, source: Rows, target: Rows, key: Key | None = None) -> Tensor:
    """Logits `[rows, target length, vocabulary]` of each next token. With a `key`, dropout is on."""
    return functional.linear(_hidden(params, config, source, target, key), params["embedding"])


def make_loss(
    config: ModelConfig,
    label_smoothing: float = 0.0,
    *,
    r_drop: float = 0.0,
    softmax_samples: int | None = None,
    train: bool = True,
) -> LossFn:
    """The loss function of a `Batch`: cross-entropy, summed over the target tokens that are not padding.

    `r_drop` and `softmax_samples` are the settings of a `TrainConfig`.
    """
    options: dict[str, Any] = {"label_smoothing": label_smoothing, "ignore_index": PAD}

    def loss_fn(params: Params, buffers: Tree, batch: Batch, key: Key) -> Loss:
        sides = batch.source, batch.target
        if r_drop:  # each row twice in one pass, which gives the copies different masks
            sides = tree.map(lambda x: torch.cat([x, x]), sides)
        x = _hidden(params, config, *sides, key if train else None)
        output = shortlist.draw(random.fold_in(key, 0), params["embedding"], batch.labels, softmax_samples)
        if not r_drop:
            return losses.cross_entropy(output.logits(x), output.labels, **options)
        first, second = map(output.logits, x.chunk(2))
        return losses.r_drop(first, second, output.labels, r_drop, **options)

    return loss_fn


def encode(params: Params, config: ModelConfig, source: Rows) -> list[KeysValues]:
    """The source as each decoder layer reads it, with dropout off."""
    x = _placed(functional.embedding(source.tokens, params["embedding"]), source, _Residual(config, []))
    memory, layers = _memory(params["encoder"], config, x, source, None), params["decoder"]["layers"]
    return [nn.project_memory(layer["cross_attention"], memory, config.heads) for layer in layers]
