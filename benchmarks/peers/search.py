"""Beam search on one run's weights: purefit's, CTranslate2's in fp32, and one without a cache.

Each goes from text to text, in batches of like length, with the same threads, beam and penalty.
CTranslate2 divides by `length ** penalty` and stops at the first `beam` finished hypotheses, so it takes
fewer steps and some of its translations differ. Its length limit is that of the longest source.
"""

import functools
import itertools
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch.nn import functional

import purefit as pf
from benchmarks.peers.turns import Contestant
from purefit import nn, translation
from purefit.translation import model as transformer
from purefit.translation import packing
from purefit.translation.corpus import reading
from purefit.translation.packing import BOS, EOS, PAD
from purefit.translation.search import products
from purefit.translation.search.beams import length_divisor
from purefit.translation.translator import EXTRA_TOKENS

Variant = Callable[[], list[str]]
LEAST_AGREEMENT = {"purefit": 1, "CTranslate2": 0.8, "no cache": 0.98}


def served(ours, lines, beam, device) -> Variant:
    """CTranslate2, with its threads within or across batches and the batch size that a trial finds best."""
    import ctranslate2  # only this row needs it

    threads, names = torch.get_num_threads(), ours.tokenizer.names()
    numbers = {name: number for number, name in enumerate(names)}
    options = {"device": device.type, "device_index": device.index or 0, "compute_type": "float32"}
    with tempfile.TemporaryDirectory() as folder:
        translation.export(ours, folder)
        models = [
            ctranslate2.Translator(folder, inter_threads=across, intra_threads=threads // across, **options)
            for across in ({1, threads} if device.type == "cpu" else {1})
        ]

    def translate(model, size):
        sources = [[names[token] for token in tokens] for tokens in ours.tokenizer.encode(lines)]
        results = model.translate_batch(  # it sorts by length itself
            sources,
            max_batch_size=size,
            beam_size=beam,
            length_penalty=ours.config.length_penalty,
            max_decoding_length=max(map(len, sources)) + EXTRA_TOKENS,
        )
        return ours.tokenizer.decode([[numbers[name] for name in one.hypotheses[0]] for one in results])

    sizes = (32, 64, 128, 256) if device.type == "cpu" else (64, 256, 1024)
    return fastest([functools.partial(translate, *choice) for choice in itertools.product(models, sizes)])


def fastest(choices: list[Variant]) -> Variant:
    def seconds(choice):
        began = time.perf_counter()
        choice()
        return time.perf_counter() - began

    choices[0]()
    return min(choices, key=seconds)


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
    while (scores[:, 0] / length_divisor(limits, penalty) > best).any():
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
def uncached(ours, lines, beam, size) -> list[str]:
    """With purefit's choice of matrix library, so that the cache gets no credit for that."""
    sources, found = ours.tokenizer.encode(lines), {}
    order = sorted(range(len(sources)), key=lambda index: len(sources[index]))
    for start in range(0, len(order), size):
        batch = order[start : start + size]
        with products.EveryLinear():
            results = search_without_cache(ours, [sources[index] for index in batch], beam)
        found.update(zip(batch, results, strict=True))
    return ours.tokenizer.decode([found[index] for index in range(len(sources))])


def _searcher(kind, run, lines, beam, device) -> Variant:
    ours, place = translation.load(run, device=device), torch.device(device)
    if kind == "CTranslate2":
        return served(ours, lines, beam, place)
    if kind == "no cache":  # settled sentences stay in its batches, so on the CPU small ones are the fastest
        return lambda: uncached(ours, lines, beam, 8 if place.type == "cpu" else 256)
    return lambda: ours.translate(lines, beam=beam)


def _work(kind, run, lines, beam, device, pause):
    search = _searcher(kind, run, lines, beam, device)
    found, expected = search(), _searcher("purefit", run, lines, beam, device)()
    share = sum(a == b for a, b in zip(found, expected, strict=True)) / len(lines)
    assert share >= LEAST_AGREEMENT[kind], f"{kind} gives purefit's translation of only {share:.1%}"
    pause(len(lines))
    while True:
        pause(len(search()))


def contestants(run: Path, source: Path, device: str, beam: int = 4) -> list[Contestant]:
    """Each translates the first 1,000 lines. The search without a cache, which is slow, takes every fifth."""
    lines = list(itertools.islice(filter(str.strip, reading.lines(source)), 1000))
    shares = {"purefit": lines, "CTranslate2": lines, "no cache": lines[::5]}
    return [
        Contestant(kind, functools.partial(_work, kind, run, share, beam, device))
        for kind, share in shares.items()
    ]
