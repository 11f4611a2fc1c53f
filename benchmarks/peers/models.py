"""Models that we did not write, unchanged, with random weights and cross-entropy.

The first six are those that the compiler's passes were tuned on. The others check that the gains carry over.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import nn
from torch.nn import functional

from benchmarks.peers.turns import Contestant


class Task(NamedTuple):
    network: Callable[[], nn.Module]
    inputs: tuple[int, ...]  # the shape of a batch
    tokens: int | None  # how many there are, unless the inputs are real numbers
    labels: tuple[int, ...]
    classes: int
    steps: int  # in a turn

    @property
    def loss(self):
        """As a user would give it to purefit."""
        return "cross_entropy" if self.network is mlp else criterion

    def start(self, device: str) -> nn.Module:
        torch.manual_seed(0)
        return self.network().to(device)

    def start_peer(self, device: str) -> nn.Module:
        return self.start(device).to(memory_format=torch.channels_last)

    def arrays(self, batches: int) -> tuple[torch.Tensor, torch.Tensor]:
        """The inputs and labels of so many batches."""
        torch.manual_seed(1)
        shape, labels = ((batches * first, *others) for first, *others in (self.inputs, self.labels))
        inputs = torch.randn(shape) if self.tokens is None else torch.randint(self.tokens, shape)
        return inputs, torch.randint(self.classes, labels)

    def batches(self, count: int, device: str, *, channels_last: bool = True) -> list[tuple]:
        x, y = (one.to(device) for one in self.arrays(count))
        x = x.to(memory_format=torch.channels_last) if x.ndim == 4 and channels_last else x
        return list(zip(x.chunk(count), y.chunk(count), strict=True))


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
vit = _stock(
    "ViTForImageClassification",
    "ViTConfig",
    hidden_size=192,
    num_hidden_layers=4,
    num_attention_heads=3,
    intermediate_size=768,
    image_size=64,
    patch_size=8,
    num_labels=10,
)
convnext = _stock(
    "ConvNextForImageClassification",
    "ConvNextConfig",
    hidden_sizes=[48, 96, 192, 384],
    depths=[1, 1, 3, 1],
    num_labels=10,
)
OTHERS = {
    "ViT": Task(vit, (16, 3, 64, 64), None, (16,), 10, 8),
    "ConvNeXt": Task(convnext, (32, 3, 64, 64), None, (32,), 10, 8),
}
TASKS = {
    "GPT-2": Task(gpt2, (8, 128), 8000, (8, 128), 8000, 4),
    "BERT": Task(bert, (16, 48), 8000, (16,), 2, 8),
    "Llama": Task(llama, (4, 256), 8000, (4, 256), 8000, 4),
    "ResNet-18": Task(resnet, (32, 3, 64, 64), None, (32,), 10, 8),
    "LSTM": Task(Recurrent, (35, 20), 4000, (35, 20), 4000, 8),
    "MLP": Task(mlp, (64, 784), None, (64,), 10, 400),
}


def logits(output):
    return getattr(output, "logits", output)


def criterion(output, labels):
    return functional.cross_entropy(logits(output).flatten(0, -2), labels.flatten())


def contestants(
    loops: dict[str, Callable], task: Task, precision: str, device: str, **options
) -> list[Contestant]:
    return [
        Contestant(
            f"{name}, {precision}",
            functools.partial(loop, task, precision, device, **options),
            precision,
            name != "plain loop",
        )
        for name, loop in loops.items()
    ]
