"""The Transformer's decoder, one token at a time, with the keys and values of earlier tokens kept.

A sentence's beams share one memory, with a slot for each token that any of them has read, and a mask says
which slots are a beam's own prefix. So to reorder beams moves no keys or values, and a new token takes a slot
that no beam sees any more.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from purefit import nn, tree
from purefit.nn import Params
from purefit.translation import model as transformer
from purefit.translation.config import ModelConfig
from purefit.translation.packing import Rows
from purefit.translation.search import kernels as fused
from purefit.translation.search import products

_SLOTS = 16  # the target's memory grows by a multiple of this


class Memory(NamedTuple):
    layers: list[Tensor]  # each [sentences, slots, 2, heads, width / heads], of keys and values
    mask: Tensor  # [sentences, 1 or beams, slots]: 0 where a beam may look, and elsewhere -inf


class Cache(NamedTuple):
    """What the decoder reads beside its input. `step` and `select` write into it, so use only the newest."""

    source: Memory
    target: Memory
    length: int  # of each prefix


def arranged(params: Params) -> Params:
    """`params`, with what `step` and `log_probs` multiply by in the order that is fastest to read."""
    decoder = tree.map(products.arranged, params["decoder"])
    return {**params, "decoder": decoder, "output": products.arranged(params["embedding"])}


@torch.no_grad()
def start(params: Params, config: ModelConfig, source: Rows) -> Cache:
    """Encode `source`, which has one sentence in each row."""
    with products.EveryLinear():
        encoded = transformer.encode(params, config, source)
    layers = [torch.stack([x.transpose(1, 2) for x in pair], 2).contiguous() for pair in encoded]
    hidden = source.sentences[:, None] == 0
    mask = layers[0].new_zeros(hidden.shape).masked_fill(hidden, -torch.inf)
    return Cache(Memory(layers, mask), Memory([x[:, :0] for x in layers], mask[:, :, :0]), 0)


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
        source = Memory(list(map(moved, source.layers)), moved(source.mask))
        target = Memory(list(map(moved, target.layers)), target.mask)
    return Cache(source, Memory(target.layers, target.mask[sentences[:, None], beams]), cache.length)


@torch.no_grad()
def step(params: Params, config: ModelConfig, cache: Cache, tokens: Tensor) -> tuple[Tensor, Cache]:
    """Read one more token `[sentences, beams]`, and give the states `[sentences, beams, width]`."""
    table, pre_norm, rows = params["embedding"], config.norm == "pre", tokens.numel()
    by_head = (*tokens.shape, config.heads, config.width // config.heads)
    source, (target, places) = cache.source, _with_new_slots(cache.target)

    def enter(block: Params, x: Tensor) -> Tensor:
        return nn.layer_norm(block["norm"], x) if pre_norm else x

    def leave(block: Params, x: Tensor, branch: Tensor) -> Tensor:
        return branch.add_(x) if pre_norm else nn.layer_norm(block["norm"], branch.add_(x))

    def attend(block: Params, queries: Tensor, memory: Tensor, mask: Tensor) -> Tensor:
        _attend(queries[:rows].view(by_head), memory, mask, out=joined[:rows].view(by_head))
        return products.linear(block["output"], joined)

    position = nn.sinusoidal_positions(tokens.new_full((), cache.length), config.width, table.dtype)
    x = position.add(functional.embedding(tokens.flatten(), table), alpha=config.width**0.5)  # [rows, width]
    x = products.padded(x)  # once, and not for each product
    joined = torch.zeros_like(x)
    for layer, own, other in zip(params["decoder"]["layers"], target.layers, source.layers, strict=True):
        block = layer["self_attention"]
        parts = products.linear(block["qkv"], enter(block, x))
        own.view(-1, 2 * config.width).index_copy_(0, places, parts[:rows, config.width :])
        x = leave(block, x, attend(block, parts[:, : config.width], own, target.mask))

        block = layer["cross_attention"]
        queries = products.linear(block["query"], enter(block, x))
        x = leave(block, x, attend(block, queries, other, source.mask))

        block = layer["feed_forward"]
        x = leave(block, x, products.feed_forward(block, enter(block, x), config.activation))
    states = enter(params["decoder"], x[:rows]).unflatten(0, tokens.shape)
    return states, Cache(source, target, cache.length + 1)


@torch.no_grad()
def log_probs(params: Params, states: Tensor) -> Tensor:
    """Of each next token, `[..., vocabulary]`."""
    weight = params.get("output", params["embedding"])
    logits = products.linear({"weight": weight, "bias": None}, states.flatten(0, -2))
    found = fused.log_softmax_(logits) if fused.takes(logits) else torch.log_softmax(logits, -1, out=logits)
    return found.unflatten(0, states.shape[:-1])


def _attend(queries: Tensor, memory: Tensor, mask: Tensor, out: Tensor) -> None:
    """Write into `out` what `queries` read. Both are `[sentences, beams, heads, width / heads]`."""
    if fused.takes(queries, memory, mask, out):
        return fused.attend(queries, memory, mask, out)
    keys, values = memory.permute(2, 0, 3, 1, 4)
    mixed = functional.scaled_dot_product_attention(queries.transpose(1, 2), keys, values, mask[:, None])
    out.copy_(mixed.transpose(1, 2))


def _with_new_slots(memory: Memory) -> tuple[Memory, Tensor]:
    """Give each beam a free slot of its own. Also gives their places among the slots of all sentences."""
    layers, mask = memory
    sentences, beams, _ = mask.shape
    if (lacking := beams - int(mask.amax(1).isinf().sum(1).min())) > 0:
        more = lacking + -lacking % _SLOTS
        layers = [torch.cat([x, x.new_zeros(()).expand(sentences, more, *x.shape[2:])], 1) for x in layers]
        mask = functional.pad(mask, (0, more), value=-torch.inf)
    slots = mask.amax(1).argsort(stable=True)[:, :beams]
    firsts = torch.arange(sentences, device=mask.device)[:, None] * mask.shape[2]
    return Memory(layers, mask.scatter(2, slots[:, :, None], 0)), (firsts + slots).flatten()
