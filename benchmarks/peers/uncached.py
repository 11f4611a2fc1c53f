"""The textbook beam search, without a cache of keys and values."""

import functools

import torch
from torch.nn import functional

import purefit as pf
from purefit import nn
from purefit.translation import model as transformer
from purefit.translation import packing
from purefit.translation.packing import BOS, EOS, PAD
from purefit.translation.search.beam_step import largest_divisor, length_divisor
from purefit.translation.translator import EXTRA_TOKENS


def next_log_probs(params, config, memory, mask, prefixes):
    """The decoder over all of `prefixes` `[rows, length]`. Only the last position gets logits."""
    table, length = params["embedding"], prefixes.shape[1]
    positions = torch.arange(length, device=prefixes.device)
    causal = (positions[:, None] >= positions)[None]

    def residual(block, x, branch):
        if config.norm == "pre":
            return x + branch(block, nn.layer_norm(block["norm"], x))
        return nn.layer_norm(block["norm"], x + branch(block, x))

    def self_attention(block, x):
        parts = nn.linear(block["qkv"], x).unflatten(-1, (3, config.heads, -1)).permute(2, 0, 3, 1, 4)
        return nn.linear(block["output"], nn.attend(*parts, causal))

    x = table[prefixes] * config.width**0.5 + nn.sinusoidal_positions(positions, config.width)
    for layer, source in zip(params["decoder"]["layers"], memory, strict=True):
        x = residual(layer["self_attention"], x, self_attention)
        x = residual(
            layer["cross_attention"], x, functools.partial(nn.cross_attention, memory=source, mask=mask)
        )
        x = residual(
            layer["feed_forward"], x, functools.partial(nn.feed_forward, activation=config.activation)
        )
    last = nn.layer_norm(params["decoder"]["norm"], x[:, -1]) if config.norm == "pre" else x[:, -1]
    return functional.linear(last, table).log_softmax(-1)


def search_without_cache(ours, sources, beam):
    """The textbook search: encode once, and decode a batch of one shape until all of it is settled."""
    params, config, penalty = ours.params, ours.config.model, ours.config.length_penalty
    rows = pf.tree.to_device(packing.source_rows([[one] for one in sources]), params["embedding"].device)
    encoded = (transformer.encode(params, config, rows), (rows.sentences != 0)[:, None])
    memory, mask = pf.tree.map(lambda x: x.repeat_interleave(beam, 0), encoded)
    limits = rows.tokens.new_tensor([len(one) + EXTRA_TOKENS for one in sources])
    index = torch.arange(len(sources), device=limits.device)[:, None]
    prefixes = limits.new_full((len(sources), beam, 1), BOS)
    scores = torch.full((len(sources), beam), -torch.inf, device=limits.device)
    best, results = scores[:, 0].clone(), [[] for _ in sources]
    scores[:, 0] = 0
    bounds = limits.numpy(force=True)
    while (
        scores[:, 0] / scores.new_tensor(largest_divisor(prefixes.shape[-1] - 1, bounds, penalty)) > best
    ).any():
        length = prefixes.shape[-1]
        log_probs = next_log_probs(params, config, memory, mask, prefixes.flatten(0, 1))
        log_probs[:, [PAD, BOS] if length > 1 else [PAD, BOS, EOS]] = -torch.inf
        scores, choices = (scores.view(-1, 1) + log_probs).view(len(sources), -1).topk(2 * beam)
        tokens = choices % config.vocabulary
        prefixes = torch.cat([prefixes[index, choices // config.vocabulary], tokens[:, :, None]], -1)
        ends = (tokens == EOS) | (length >= limits[:, None])
        final, which = (
            scores.masked_fill(~ends, -torch.inf)[:, :beam] / length_divisor(length, penalty)
        ).max(1)
        for row in (final > best).nonzero()[:, 0].tolist():
            results[row] = prefixes[row, which[row]].tolist()
        best = best.maximum(final)
        scores, kept = scores.masked_fill(ends, -torch.inf).topk(beam)
        prefixes = prefixes[index, kept]
    return results


@torch.inference_mode()
def translate(ours, lines, beam, size) -> list[str]:
    sources, found = ours.tokenizer.encode(lines), {}
    order = sorted(range(len(sources)), key=lambda index: len(sources[index]))
    for start in range(0, len(order), size):
        batch = order[start : start + size]
        results = search_without_cache(ours, [sources[index] for index in batch], beam)
        found.update(zip(batch, results, strict=True))
    return ours.tokenizer.decode([found[index] for index in range(len(sources))])
