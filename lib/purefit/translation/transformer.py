"""The encoder-decoder of "Attention Is All You Need" (Vaswani et al., 2017), as pure functions."""

from typing import NamedTuple

from torch import Tensor
from torch.nn import functional

from purefit import losses, nn, random
from purefit.losses import Loss, LossFn
from purefit.nn import KeysValues, Params
from purefit.random import Key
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


def _embed(params: Params, tokens: Tensor, positions: Tensor, residual: _Residual) -> Tensor:
    table = params["embedding"]
    width = table.shape[-1]
    x = functional.embedding(tokens, table) * width**0.5
    return residual.drop(x + nn.sinusoidal_positions(positions, width, table.dtype))


def _same_sentence(queries: Rows, keys: Rows) -> Tensor:
    return queries.sentences[:, :, None] == keys.sentences[:, None, :]  # [rows, queries, keys]


def _encode(params: Params, source: Rows, residual: _Residual) -> list[KeysValues]:
    """The source as each decoder layer reads it."""
    heads, mask = residual.config.heads, _same_sentence(source, source)
    x = _embed(params, source.tokens, source.positions, residual)
    for layer in params["encoder"]["layers"]:
        block = layer["self_attention"]
        x = residual.leave(block, x, nn.self_attention(block, residual.enter(block, x), heads, mask)[0])
        x = residual.feed_forward(layer["feed_forward"], x)
    x = residual.enter(params["encoder"], x)
    return [nn.project_memory(layer["cross_attention"], x, heads) for layer in params["decoder"]["layers"]]


class Cache(NamedTuple):
    """What the decoder reads beside its input."""

    memory: list[KeysValues]  # for each layer, [sentences, heads, source length, width / heads]
    memory_mask: Tensor  # [sentences, 1 or target length, source length]
    past: list[KeysValues] | None  # for each layer, [sentences · beams, heads, tokens so far, width / heads]


def _decode(
    params: Params, x: Tensor, mask: Tensor | None, cache: Cache, residual: _Residual
) -> tuple[Tensor, Cache]:
    past = []
    for index, layer in enumerate(params["decoder"]["layers"]):
        block, before = layer["self_attention"], cache.past[index] if cache.past else None
        branch, seen = nn.self_attention(block, residual.enter(block, x), residual.config.heads, mask, before)
        past.append(seen)
        x = residual.leave(block, x, branch)

        block = layer["cross_attention"]
        # A sentence's beams query its memory side by side, so that the memory is never copied for them.
        queries = residual.enter(block, x).reshape(len(cache.memory_mask), -1, x.shape[-1])
        branch = nn.cross_attention(block, queries, cache.memory[index], cache.memory_mask)
        x = residual.leave(block, x, branch.reshape(x.shape))
        x = residual.feed_forward(layer["feed_forward"], x)
    logits = functional.linear(residual.enter(params["decoder"], x), params["embedding"])
    return logits, Cache(cache.memory, cache.memory_mask, past)


def apply(params: Params, config: ModelConfig, source: Rows, target: Rows, key: Key | None = None) -> Tensor:
    """Logits `[rows, target length, vocabulary]` of each next token. With a `key`, dropout is on."""
    dropouts = 2 + 2 * config.encoder_layers + 3 * config.decoder_layers
    residual = _Residual(config, [] if key is None else list(random.split(key, dropouts)))
    cache = Cache(_encode(params, source, residual), _same_sentence(target, source), None)
    earlier = target.positions[:, :, None] >= target.positions[:, None, :]
    x = _embed(params, target.tokens, target.positions, residual)
    return _decode(params, x, _same_sentence(target, target) & earlier, cache, residual)[0]


def make_loss(config: ModelConfig, label_smoothing: float = 0.0, *, train: bool = True) -> LossFn:
    """The loss function of a `Batch`: cross-entropy, summed over the target tokens that are not padding."""

    def loss_fn(params: Params, buffers: Tree, batch: Batch, key: Key) -> Loss:
        logits = apply(params, config, batch.source, batch.target, key if train else None)
        return losses.cross_entropy(logits, batch.labels, label_smoothing=label_smoothing, ignore_index=PAD)

    return loss_fn


def encode(params: Params, config: ModelConfig, source: Rows) -> list[KeysValues]:
    """The source as each decoder layer reads it, with dropout off."""
    return _encode(params, source, _Residual(config, []))


def start_decoding(params: Params, config: ModelConfig, source: Rows) -> Cache:
    """Encode `source`, which has one sentence in each row."""
    memory = _encode(params, source, _Residual(config, []))
    memory = [(keys.contiguous(), values.contiguous()) for keys, values in memory]
    return Cache(memory, (source.sentences != 0)[:, None, :], None)


def decode_next(params: Params, config: ModelConfig, cache: Cache, tokens: Tensor) -> tuple[Tensor, Cache]:
    """Read one more token `[sentences, beams]`, and give the logits `[sentences, beams, vocabulary]`."""
    residual = _Residual(config, [])
    position = tokens.new_full((), cache.past[0][0].shape[-2] if cache.past else 0)
    x = _embed(params, tokens.reshape(-1, 1), position, residual)
    logits, cache = _decode(params, x, None, cache, residual)
    return logits.reshape(*tokens.shape, -1), cache


def select(cache: Cache, sentences: Tensor, beams: Tensor) -> Cache:
    """Go on with these `sentences` `[n]` alone, in order, and for each with these `beams` `[n, width]`."""
    assert cache.past is not None
    count = len(cache.memory_mask)
    rows = (sentences[:, None] * (len(cache.past[0][0]) // count) + beams).flatten()
    past = [(keys.index_select(0, rows), values.index_select(0, rows)) for keys, values in cache.past]
    if len(sentences) == count:
        return cache._replace(past=past)
    memory = [(keys[sentences], values[sentences]) for keys, values in cache.memory]
    return Cache(memory, cache.memory_mask[sentences], past)
