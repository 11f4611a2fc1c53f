"""The translation model from stock `nn.Transformer` layers, trained as PyTorch's tuning guide advises."""

import itertools
import warnings

import torch
from torch import nn
from torch.nn import functional

import purefit as pf
from purefit.translation import TrainConfig, packing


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


def _trainee(config, device, **adam):
    torch.manual_seed(0)
    warnings.filterwarnings("ignore", "enable_nested_tensor")  # a path for inference alone
    model = StockTransformer(config).to(device)
    optimizer = torch.optim.AdamW(
        model.parameters(), config.learning_rate, (0.9, 0.98), 1e-9, config.weight_decay, **adam
    )
    ramp = pf.optim.inverse_sqrt(1.0, config.warmup_steps)
    return model, optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: float(ramp(step)))


def train(config, batches, steps, device, pause, *, compiled):
    """Fused Adam, autocast and, on a GPU, CUDA graphs. Kernels need not be deterministic."""
    model, optimizer, schedule = _trainee(config, device, fused=True)
    mode = "reduce-overhead" if device != "cpu" else None
    forward = torch.compile(model, dynamic=False, mode=mode) if compiled else model
    feed = itertools.cycle([(pf.tree.to_device(batch, device), real_tokens(batch)) for batch in batches])
    while True:
        tokens = 0
        for batch, count in itertools.islice(feed, steps):
            optimizer.zero_grad()
            with torch.autocast(torch.device(device).type, torch.bfloat16, config.precision == "bf16"):
                loss = forward(batch.source.tokens, batch.target.tokens, batch.labels)
            loss.backward()
            optimizer.step()
            schedule.step()
            tokens += count
        pause(tokens, loss.detach())


def train_as_in_a_notebook(config, batches, steps, device, pause, *, micro_tokens=896):
    """fp32 and small micro-batches, each copied to the device and its loss read at once."""
    (model, optimizer, schedule), feed = _trainee(config, device), itertools.cycle(batches)
    while True:
        tokens = 0
        for batch in itertools.islice(feed, steps):
            fields, rows = (batch.source.tokens, batch.target.tokens, batch.labels), len(batch.labels)
            optimizer.zero_grad()
            mean = 0.0
            for part in zip(*(x.split(micro_tokens // batch.labels.shape[1]) for x in fields), strict=True):
                loss = model(*(x.to(device) for x in part)) * len(part[0]) / rows
                loss.backward()
                mean += loss.item()
            optimizer.step()
            schedule.step()
            tokens += real_tokens(batch)
        pause(tokens, mean)


def real_tokens(batch) -> int:
    """Of a batch's targets, or those of a list of micro-batches."""
    return sum(int((one.labels != packing.PAD).sum()) for one in (batch if type(batch) is list else [batch]))
