"""Six models that we did not write, unchanged, with random weights, AdamW and cross-entropy.

Ours goes through `fit`. The peers have fused AdamW and, for images, channels last. A turn is a few steps.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import nn
from torch.nn import functional

import purefit as pf
from benchmarks.peers.turns import Contestant

BATCHES = 4


class Task(NamedTuple):
    network: Callable[[], nn.Module]
    inputs: tuple[int, ...]  # the shape of a batch
    tokens: int | None  # how many there are, unless the inputs are real numbers
    labels: tuple[int, ...]
    classes: int
    steps: int  # in a turn

    def start(self, device: str) -> tuple[nn.Module, list]:
        torch.manual_seed(0)
        shape = (BATCHES, *self.inputs)
        inputs = torch.randn(shape) if self.tokens is None else torch.randint(self.tokens, shape)
        labels = torch.randint(self.classes, (BATCHES, *self.labels))
        batches = [
            (x.to(device, copy=True), y.to(device, copy=True)) for x, y in zip(inputs, labels, strict=True)
        ]
        return self.network().to(device), batches * (self.steps // BATCHES)


def from_transformers(model: str, config: str, **sizes) -> nn.Module:
    import transformers

    return getattr(transformers, model)(getattr(transformers, config)(**sizes))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.lstm, self.head = (
            nn.Embedding(4000, 200),
            nn.LSTM(200, 200, 2),
            nn.Linear(200, 4000),
        )

    def forward(self, tokens):
        return self.head(self.lstm(self.embedding(tokens))[0])


def mlp():
    return nn.Sequential(nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 10))


_TEXT = {"vocab_size": 8000, "use_cache": False, "bos_token_id": 0, "eos_token_id": 0}
_FOUR_LAYERS = {**_TEXT, "num_hidden_layers": 4, "hidden_size": 256, "num_attention_heads": 4}
_stock = functools.partial(functools.partial, from_transformers)
gpt2 = _stock("GPT2LMHeadModel", "GPT2Config", **_TEXT, n_layer=6, n_embd=192, n_head=6, n_positions=128)
bert = _stock("BertForSequenceClassification", "BertConfig", **_FOUR_LAYERS, intermediate_size=1024)
llama = _stock("LlamaForCausalLM", "LlamaConfig", **_FOUR_LAYERS, intermediate_size=704)
resnet = _stock(
    "ResNetForImageClassification",
    "ResNetConfig",
    layer_type="basic",
    depths=[2] * 4,
    embedding_size=32,
    hidden_sizes=[32, 64, 128, 256],
    num_labels=10,
)
TASKS = {
    "GPT-2": Task(gpt2, (8, 128), 8000, (8, 128), 8000, 4),
    "BERT": Task(bert, (16, 48), 8000, (16,), 2, 8),
    "Llama": Task(llama, (4, 256), 8000, (4, 256), 8000, 4),
    "ResNet-18": Task(resnet, (32, 3, 64, 64), None, (32,), 10, 8),
    "LSTM": Task(Recurrent, (35, 20), 4000, (35, 20), 4000, 8),
    "MLP": Task(mlp, (64, 784), None, (64,), 10, 400),
}


def criterion(output, labels):
    return functional.cross_entropy(getattr(output, "logits", output).flatten(0, -2), labels.flatten())


def by_purefit(task, precision, device, pause, *, compiled):
    def after_epoch(event):
        if isinstance(event, pf.hooks.EpochEnd):
            pause(task.steps, event.values["loss"])

    net, batches = task.start(device)
    options = {"precision": precision, "compile": compiled, "hooks": [pf.hooks.PerEpoch(after_epoch)]}
    pf.fit(net, "adamw", criterion, batches, epochs=1000, progress=False, **options)


def by_hand(task, precision, device, pause, *, compiled):
    net, batches = task.start(device)
    optimizer = torch.optim.AdamW(net.to(memory_format=torch.channels_last).parameters(), fused=True)
    batches = [(x.to(memory_format=torch.channels_last) if x.ndim == 4 else x, y) for x, y in batches]

    def loss_of(x, y):
        with torch.autocast(x.device.type, torch.bfloat16, precision == "bf16"):
            return criterion(net(x), y)

    if compiled:
        loss_of = torch.compile(loss_of, mode=None if device == "cpu" else "reduce-overhead")
    while True:
        total = 0
        for batch in batches:
            optimizer.zero_grad()
            loss = loss_of(*batch)
            loss.backward()
            optimizer.step()
            total += loss.detach()
        pause(task.steps, total / task.steps)


def contestants(task: Task, precision: str, device: str) -> list[Contestant]:
    kinds = [
        ("purefit, compiled", by_purefit, True),
        ("purefit, eager", by_purefit, False),
        ("plain loop", by_hand, False),
        ("torch.compile", by_hand, True),
    ]
    return [
        Contestant(
            f"{name}, {precision}",
            functools.partial(loop, task, precision, device, compiled=compiled),
            precision,
            compiled,
        )
        for name, loop, compiled in kinds
    ]
