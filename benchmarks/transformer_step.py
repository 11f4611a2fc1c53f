"""Time purefit's Transformer step beside one of stock `nn.Transformer` layers, eager and compiled.

All train the model of a preset on the same sentences, with dropout at the same places, label smoothing and
Adam. They take turns, so that a busy machine slows them alike. The peers get their best case: no padding
beyond that of a length-sorted batch, one fixed shape, fused Adam, and no deterministic kernels.
"""

import dataclasses
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
import tyro
from rich.console import Console
from rich.table import Table
from torch import nn
from torch.nn import functional

import purefit as pf
from purefit.translation import PRESETS, Corpus, Tokenizer, TrainConfig, cache, datasets, packing, training

Step = Callable[[], torch.Tensor]  # one update; gives its loss


class StockTransformer(nn.Module):
    def __init__(self, config: TrainConfig):
        super().__init__()
        model, self.label_smoothing = config.model, config.label_smoothing
        self.embedding = nn.Embedding(model.vocabulary, model.width)
        nn.init.normal_(self.embedding.weight, std=0.5 * model.width**-0.5)
        self.dropout = nn.Dropout(model.dropout)
        self.register_buffer("positions", pf.nn.sinusoidal_positions(torch.arange(512), model.width))
        self.transformer = nn.Transformer(
            model.width,
            model.heads,
            model.encoder_layers,
            model.decoder_layers,
            model.feed_forward,
            model.dropout,
            model.activation,
            batch_first=True,
            norm_first=model.norm == "pre",
        )
        # Stock layers also drop attention weights and hidden features, which the paper does not.
        for layer in [*self.transformer.encoder.layers, *self.transformer.decoder.layers]:
            layer.dropout = nn.Identity()
            for attention in layer.children():
                if isinstance(attention, nn.MultiheadAttention):
                    attention.dropout = 0.0

    def embed(self, tokens: torch.Tensor) -> torch.Tensor:
        scaled = self.embedding(tokens) * self.embedding.embedding_dim**0.5
        return self.dropout(scaled + self.positions[: tokens.shape[1]])

    def forward(self, source: torch.Tensor, target: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        padding = source == packing.PAD
        hidden = self.transformer(
            self.embed(source),
            self.embed(target),
            tgt_mask=nn.Transformer.generate_square_subsequent_mask(target.shape[1], device=target.device),
            tgt_is_causal=True,
            src_key_padding_mask=padding,
            memory_key_padding_mask=padding,
        )
        logits = functional.linear(hidden, self.embedding.weight).flatten(0, 1)
        return functional.cross_entropy(
            logits, labels.flatten(), ignore_index=packing.PAD, label_smoothing=self.label_smoothing
        )


def stock_step(config: TrainConfig, batch: packing.Batch, *, compiled: bool) -> Step:
    torch.manual_seed(0)
    device = batch.labels.device
    model = StockTransformer(config).to(device)
    optimizer = torch.optim.Adam(model.parameters(), config.learning_rate, (0.9, 0.98), 1e-9, fused=True)
    ramp = pf.optim.inverse_sqrt(1.0, config.warmup_steps)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: float(ramp(step)))
    mode = "reduce-overhead" if device.type == "cuda" else None
    forward = torch.compile(model, fullgraph=True, dynamic=False, mode=mode) if compiled else model

    def step() -> torch.Tensor:
        optimizer.zero_grad()
        with torch.autocast(device.type, torch.bfloat16, enabled=config.precision == "bf16"):
            loss = forward(batch.source.tokens, batch.target.tokens, batch.labels)
        loss.backward()
        optimizer.step()
        schedule.step()
        return loss.detach()

    return step


def purefit_step(config: TrainConfig, batch: packing.Batch) -> Step:
    """The step that `purefit train` runs, with its moving average and its check for NaN."""
    state = training.first_state(config, batch.labels.device)
    train_step = pf.jit(training.make_step(config), donate=True)

    def step() -> torch.Tensor:
        nonlocal state
        state, logs = train_step(state, batch)
        return logs["loss"]

    return step


def make_batches(config: TrainConfig, corpus: Corpus) -> tuple[packing.Batch, packing.Batch]:
    """A packed batch as training draws it, and a batch of the same budget from the middle by length."""
    tokenizer = Tokenizer.from_pairs(corpus, config.model.vocabulary)
    with tempfile.TemporaryDirectory() as folder:
        stored = cache.CorpusCache(corpus, Path(folder)).pairs(tokenizer, config.max_length)
        pairs, layout = list(stored), stored.layout(config.max_length, config.batch_tokens)
    packed = packing.batches(pairs, layout, config.batch_tokens, seed=0)
    length = statistics.median_high(max(map(len, pair)) for pair in pairs)
    alike = [pair for pair in pairs if len(pair[1]) == length and len(pair[0]) <= length]
    alike.sort(key=lambda pair: -len(pair[0]))
    rows = [[pair] for pair in alike[: config.batch_tokens // (length + 1)]]
    return packed.batches[0], packing.make_batch(rows)


def main(
    train: tuple[Path, Path] | None = None,
    preset: str = "multi30k-quick",
    device: str = "cuda" if torch.cuda.is_available() else "cpu",
    rounds: int = 10,
    steps: int = 5,
) -> None:
    """Print each step's speed in real target tokens.

    Args:
        train: Source and target text. By default, the preset's corpus is downloaded.
        preset: The model, and the size of a micro-batch.
        device: Where all of them run.
        rounds: Turns for each step.
        steps: Updates in one turn.
    """
    config = PRESETS[preset]
    config = dataclasses.replace(config, batch_tokens=config.micro_batch_tokens or config.batch_tokens)
    corpus = Corpus(train) if train else datasets.fetch(config.dataset)["train"]
    packed, by_length = pf.tree.to_device(make_batches(config, corpus), device)
    ours = dataclasses.replace(config, precision=pf.fastest_precision(device))
    entries = {f"purefit, {ours.precision}": (purefit_step(ours, packed), packed)}
    for precision in sorted({"fp32", ours.precision}):
        for compiled in (False, True):
            name = f"nn.Transformer, {'torch.compile' if compiled else 'eager'}, {precision}"
            peer = dataclasses.replace(config, precision=precision)
            entries[name] = (stock_step(peer, by_length, compiled=compiled), by_length)

    losses = {name: [float(step()) for _ in range(3)][:1] for name, (step, _) in entries.items()}  # warm-up
    speeds: dict[str, list[float]] = {name: [] for name in entries}
    for _ in range(rounds):
        for name, (step, batch) in entries.items():
            tokens, start = int((batch.labels != packing.PAD).sum()), time.perf_counter()
            for _ in range(steps):
                loss = step()
            losses[name].append(float(loss))  # waits for the device
            speeds[name].append(tokens * steps / (time.perf_counter() - start))

    table = Table("step", "tokens/s", "range", "loss", "purefit is", box=None)
    medians = {name: statistics.median(found) for name, found in speeds.items()}
    for name, median in medians.items():
        spread = f"{min(speeds[name]):,.0f} to {max(speeds[name]):,.0f}"
        fall = f"{losses[name][0]:.2f} to {losses[name][-1]:.2f}"
        table.add_row(name, f"{median:,.0f}", spread, fall, f"{next(iter(medians.values())) / median:.2f}x")
    console = Console(width=110)
    console.print(f"{preset} on {device}, {torch.get_num_threads()} threads, torch {torch.__version__}")
    console.print(table)


if __name__ == "__main__":
    tyro.cli(main)
