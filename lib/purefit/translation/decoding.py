"""The Transformer's decoder, one token at a time, with the keys and values of earlier tokens kept.

A sentence's beams share one memory, with a slot for each token that any of them has read, and a mask says
which slots are a beam's own prefix. So to reorder beams moves no keys or values.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from purefit import nn
from purefit.nn import KeysValues, Params, products
from purefit.translation import transformer
from purefit.translation.config import ModelConfig
from purefit.translation.packing import Rows

_SLOTS = 16  # they come in multiples of this: a softmax over less than a whole vector is ten times slower


class Memory(NamedTuple):
    layers: list[KeysValues]  # each [sentences, heads, slots, width / heads]
    mask: Tensor  # [sentences, 1 or beams, slots]: 0 where a beam may look, and elsewhere -inf


class Cache(NamedTuple):
    """What the decoder reads beside its input. `step` and `select` write into it, so use only the newest."""

    source: Memory
    target: Memory
    filled: int  # of the target's slots
    length: int  # of each prefix


@torch.no_grad()
def start(params: Params, config: ModelConfig, source: Rows) -> Cache:
    """Encode `source`, which has one sentence in each row."""
    with products.EveryLinear():
        layers = transformer.encode(params, config, source)
    spare = -source.tokens.shape[1] % _SLOTS
    layers = _map(lambda x: functional.pad(x, (0, 0, 0, spare)).contiguous(), layers)
    hidden = functional.pad(source.sentences, (0, spare))[:, None] == 0
    mask = layers[0][0].new_zeros(hidden.shape).masked_fill(hidden, -torch.inf)
    target = Memory(
        _map(lambda x: torch.zeros_like(x[:, :, :_SLOTS]), layers), mask[:, :, :_SLOTS] - torch.inf
    )
    return Cache(Memory(layers, mask), target, 0, 0)


def select(cache: Cache, sentences: Tensor, beams: Tensor) -> Cache:
    """Go on with these `sentences` `[n]` alone, in order, and for each with these `beams` `[n, width]`.

    Only a sentence whose place changes is copied.
    """
    source, target = cache.source, cache.target
    places = (sentences != torch.arange(len(sentences), device=sentences.device)).nonzero()[:, 0]
    movers = sentences[places]

    def moved(x: Tensor) -> Tensor:
        return (x.index_copy_(0, places, x.index_select(0, movers)) if len(places) else x)[: len(sentences)]

    if len(places) or len(sentences) < len(source.mask):
        source = Memory(_map(moved, source.layers), moved(source.mask))
        target = Memory(_map(moved, target.layers), target.mask)
    return cache._replace(source=source, target=Memory(target.layers, target.mask[sentences[:, None], beams]))


@torch.no_grad()
def step(params: Params, config: ModelConfig, cache: Cache, tokens: Tensor) -> tuple[Tensor, Cache]:
    """Read one more token `[sentences, beams]`, and give the states `[sentences, beams, width]`."""
    table, pre_norm, beams = params["embedding"], config.norm == "pre", tokens.shape[1]
    source, target, filled, length = cache
    if filled + beams > target.mask.shape[-1]:
        target, filled = _compacted(target, beams)
    new = slice(filled, filled + beams)
    target.mask[:, :, new].diagonal(0, 1, 2).zero_()

    def enter(block: Params, x: Tensor) -> Tensor:
        return nn.layer_norm(block["norm"], x) if pre_norm else x

    def leave(block: Params, x: Tensor, branch: Tensor) -> Tensor:
        return branch.add_(x) if pre_norm else nn.layer_norm(block["norm"], branch.add_(x))

    def project(linear: Params, x: Tensor) -> Tensor:  # [parts, sentences, heads, beams, width / heads]
        parts = products.linear(linear, x).view(*tokens.shape, -1, config.heads, config.width // config.heads)
        return parts.permute(2, 0, 3, 1, 4)

    position = nn.sinusoidal_positions(tokens.new_full((), length), config.width, table.dtype)
    x = position.add(functional.embedding(tokens.flatten(), table), alpha=config.width**0.5)  # [rows, width]
    masks = [memory.mask.repeat_interleave(config.heads, 0) for memory in (target, source)]
    for layer, own, other in zip(params["decoder"]["layers"], target.layers, source.layers, strict=True):
        block = layer["self_attention"]
        queries, own[0][:, :, new], own[1][:, :, new] = project(block["qkv"], enter(block, x))
        x = leave(block, x, products.linear(block["output"], _attend(queries, *own, masks[0])))

        block = layer["cross_attention"]
        queries = project(block["query"], enter(block, x))[0]
        x = leave(block, x, products.linear(block["output"], _attend(queries, *other, masks[1])))

        block = layer["feed_forward"]
        x = leave(block, x, products.feed_forward(block, enter(block, x), config.activation))
    states = enter(params["decoder"], x).unflatten(0, tokens.shape)
    return states, Cache(source, target, new.stop, length + 1)


@torch.no_grad()
def log_probs(params: Params, states: Tensor) -> Tensor:
    """Of each next token, `[..., vocabulary]`."""
    logits = products.linear({"weight": params["embedding"], "bias": None}, states.flatten(0, -2))
    return torch.log_softmax(logits, -1, out=logits).unflatten(0, states.shape[:-1])


def _attend(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
    """`nn.attend` in fewer passes, with a mask to add for each sentence and head. Gives `[rows, width]`."""
    _, heads, _, depth = queries.shape
    scores = torch.baddbmm(mask, queries.flatten(0, 1), keys.flatten(0, 1).mT, alpha=depth**-0.5)
    mixed = torch.bmm(scores.softmax(-1), values.flatten(0, 1))
    return mixed.view(queries.shape).transpose(1, 2).reshape(-1, heads * depth)


def _compacted(memory: Memory, room: int) -> tuple[Memory, int]:
    """The slots that a beam can still see, then at least `room` free ones; and where those start."""
    sentences, heads, slots, depth = memory.layers[0][0].shape
    unseen, order = memory.mask.amax(1).isinf().sort(stable=True)
    filled = slots - int(unseen.sum(1).min())
    size = filled + room + -(filled + room) % _SLOTS
    order = order[:, :filled]
    mask = memory.mask.take_along_dim(order[:, None], 2)
    firsts = torch.arange(sentences * heads, device=order.device).view(sentences, heads, 1) * slots
    index = (firsts + functional.pad(order, (0, size - filled))[:, None]).flatten()
    layers = _map(
        lambda x: x.view(-1, depth).index_select(0, index).view(sentences, heads, size, depth), memory.layers
    )
    return Memory(layers, functional.pad(mask, (0, size - filled), value=-torch.inf)), filled


def _map(fn: Callable[[Tensor], Tensor], layers: list[KeysValues]) -> list[KeysValues]:
    return [(fn(keys), fn(values)) for keys, values in layers]
