"""Fitting a classifier with Adam, shuffling and an accuracy, by each library's own loop. A turn is an epoch.

No loop shows progress or writes files. The peers have fused Adam and, for images, channels last.
"""

import functools
import gzip
import logging
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import nn
from torch.nn import functional

import purefit as pf
from benchmarks.peers.turns import Contestant


class Task(NamedTuple):
    network: Callable[[], nn.Module]
    x: np.ndarray
    y: np.ndarray
    batch_size: int
    epochs: int  # as planned; `fit` decides by them whether to compile

    def start(self) -> nn.Module:
        torch.manual_seed(0)
        return self.network()

    def start_peer(self) -> tuple[nn.Module, torch.optim.Optimizer]:
        net = self.start().to(memory_format=torch.channels_last)
        return net, torch.optim.Adam(net.parameters(), fused=True)


def mlp():
    return nn.Sequential(nn.Linear(20, 64), nn.ReLU(), nn.Linear(64, 5))


def cnn():
    def block(inputs, outputs):
        convolution = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
        return convolution, nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2)

    head = nn.Flatten(), nn.Linear(64 * 7 * 7, 128), nn.ReLU(), nn.Dropout(0.3), nn.Linear(128, 10)
    return nn.Sequential(*block(1, 32), *block(32, 64), *head)


def points(count: int, epochs: int) -> Task:
    x = np.random.default_rng(0).standard_normal((count, 20), np.float32)
    return Task(mlp, x, x[:, :5].argmax(1), 32, epochs)


def fashion(folder: Path, count: int = 10_000) -> Task:
    def read(name, header):
        return np.frombuffer(gzip.decompress((folder / f"train-{name}-ubyte.gz").read_bytes()), np.uint8)[
            header:
        ]

    x, y = read("images-idx3", 16).reshape(-1, 1, 28, 28)[:count], read("labels-idx1", 8)[:count]
    # As many steps as ten epochs of all 60,000 images.
    return Task(cnn, (x / np.float32(255)), y.astype(np.int64), 125, 600_000 // count)


class Mixed(nn.Module):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, x):
        with torch.autocast("cpu", torch.bfloat16):
            return self.net(x).float()


def by_purefit(task, precision, pause):
    def after_epoch(event):
        if isinstance(event, pf.hooks.EpochEnd):
            pause(len(task.y), event.values["loss"])

    options = {
        "epochs": task.epochs,
        "batch_size": task.batch_size,
        "precision": precision,
        "progress": False,
    }
    hooks = [pf.hooks.PerEpoch(after_epoch)]
    pf.fit(
        task.start(), "adam", "cross_entropy", (task.x, task.y), metrics=["accuracy"], hooks=hooks, **options
    )


def by_scan(task, precision, pause):
    model, optimizer = pf.from_module(task.start()), pf.optim.adam()
    loss_fn = pf.supervised(model, "cross_entropy", ["accuracy"], precision=precision)
    step, state = (
        pf.jit(pf.make_train_step(pf.gradient(loss_fn), optimizer)),
        pf.init_state(model.params, optimizer),
    )
    generator = np.random.default_rng(0)
    while True:
        order = generator.permutation(len(task.y)).reshape(-1, task.batch_size)
        state, logs = pf.scan(step, state, (task.x[order], task.y[order]))
        pause(len(task.y), logs["loss"].mean())


def by_poutyne(task, precision, pause):
    import poutyne

    net, optimizer = task.start_peer()
    net = Mixed(net) if precision == "bf16" else net
    model = poutyne.Model(net, optimizer, "cross_entropy", batch_metrics=["accuracy"])
    callback = poutyne.LambdaCallback(on_epoch_end=lambda epoch, logs: pause(len(task.y), logs["loss"]))
    options = {"epochs": task.epochs, "batch_size": task.batch_size, "dataloader_kwargs": {"shuffle": True}}
    model.fit(task.x, task.y, callbacks=[callback], verbose=False, **options)


def by_lightning(task, precision, pause):
    import lightning

    class Classifier(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.optimizer = task.start_peer()

        def training_step(self, batch, index):
            scores = self.net(batch[0])
            loss, accuracy = (
                functional.cross_entropy(scores, batch[1]),
                scores.argmax(1).eq(batch[1]).float().mean(),
            )
            self.log_dict({"loss": loss, "accuracy": accuracy}, on_step=False, on_epoch=True, logger=False)
            return loss

        def on_train_epoch_end(self):
            pause(len(task.y), self.trainer.callback_metrics["loss"])

        def configure_optimizers(self):
            return self.optimizer

    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    examples = torch.utils.data.TensorDataset(torch.from_numpy(task.x), torch.from_numpy(task.y))
    lightning.Trainer(
        accelerator="cpu",
        precision="bf16-mixed" if precision == "bf16" else "32-true",
        max_epochs=task.epochs,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    ).fit(Classifier(), torch.utils.data.DataLoader(examples, task.batch_size, shuffle=True))


def by_hand(task, precision, pause, *, compiled=False):
    (net, optimizer), x, y = task.start_peer(), torch.from_numpy(task.x), torch.from_numpy(task.y)
    net = Mixed(net) if precision == "bf16" else net
    net = torch.compile(net) if compiled else net
    while True:
        total = right = 0
        for rows in torch.randperm(len(y)).split(task.batch_size):
            scores, labels = net(x[rows]), y[rows]
            loss = functional.cross_entropy(scores, labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            total, right = total + loss.detach() * len(rows), right + (scores.argmax(1) == labels).sum()
        pause(len(y), total / len(y))


def by_jax(task, precision, pause, *, scanned=False):
    import jax
    import optax

    def loss_fn(params, x, y):
        scores = jax.nn.relu(x @ params[0] + params[1]) @ params[2] + params[3]
        return optax.softmax_cross_entropy_with_integer_labels(scores, y).mean(), (
            scores.argmax(1) == y
        ).sum()

    @functools.partial(jax.jit, donate_argnums=0)
    def step(state, x, y):
        params, opt_state, total, right = state
        (loss, hits), grads = jax.value_and_grad(loss_fn, has_aux=True)(params, x, y)
        updates, opt_state = optimizer.update(grads, opt_state)
        return optax.apply_updates(params, updates), opt_state, total + loss * len(y), right + hits

    @jax.jit
    def epoch(state, *batches):
        return jax.lax.scan(lambda state, batch: (step(state, *batch), None), state, batches)[0]

    optimizer, labels, generator = optax.adam(1e-3), task.y.astype(np.int32), np.random.default_rng(0)
    params = [jax.numpy.array(leaf.detach().numpy().T) for leaf in task.start().parameters()]
    state = params, optimizer.init(params)
    while True:
        state = (*state[:2], np.float32(0), np.int32(0))
        order = generator.permutation(len(labels)).reshape(-1, task.batch_size)
        if scanned:
            state = epoch(state, task.x[order], labels[order])
        else:
            for rows in order:
                state = step(state, task.x[rows], labels[rows])
        pause(len(labels), state[2] / len(labels))


def whole_calls(loop, task, pause):
    """A turn is a few whole calls, each with its setting up."""
    while True:
        losses = []
        for _ in range(5):
            loop(task, "fp32", lambda examples, loss, losses=losses: losses.append(loss))
        pause(5, losses[-1])


LOOPS = {
    "purefit": by_purefit,
    "purefit, pf.scan": by_scan,
    "Poutyne": by_poutyne,
    "Lightning": by_lightning,
    "hand loop": by_hand,
    "torch.compile loop": functools.partial(by_hand, compiled=True),
    "jax.jit": by_jax,
    "jax.lax.scan": functools.partial(by_jax, scanned=True),
}


def contestants(task: Task, names: list[str], precisions: list[str]) -> list[Contestant]:
    return [
        Contestant(
            f"{name}, {precision}",
            functools.partial(LOOPS[name], task, precision),
            precision,
            name in ("purefit", "purefit, pf.scan", "torch.compile loop", "jax.jit", "jax.lax.scan"),
        )
        for name in names
        for precision in precisions
    ]


def short_contestants(task: Task) -> list[Contestant]:
    return [
        Contestant(name, functools.partial(whole_calls, LOOPS[name], task)) for name in ("purefit", "Poutyne")
    ]


def flops_per_example(task: Task) -> float:
    x = torch.from_numpy(task.x[: task.batch_size])
    net = task.start()
    return pf.benchmark(lambda: net(x).sum().backward(), rounds=1, calls=1)[0].flops / len(x)
