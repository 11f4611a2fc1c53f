"""A model whose scores are its inputs, and ways to cut a data set into batches."""

import itertools

import torch
from hypothesis import strategies as st

import purefit as pf

SIZE = 12
KEY = pf.random.key(0)
seeds = st.integers(0, 10_000)
cuts = st.sets(st.integers(1, SIZE - 1), max_size=4)


def scaling(dtype=torch.float64):
    """It multiplies each input by a weight of one, so a test chooses the outputs and still has a gradient."""

    def apply(params, buffers, key, *inputs, train):
        outputs = tuple(x * params["w"] for x in inputs)
        return (outputs[0] if len(outputs) == 1 else outputs), buffers

    return pf.Model({"w": torch.ones((), dtype=dtype)}, {}, apply)


def normal(seed, *shape):
    return torch.randn(SIZE, *shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


def labels(seed, classes, *shape):
    return torch.randint(classes, (SIZE, *shape), generator=torch.Generator().manual_seed(seed + 1))


def cut(batch, places):
    edges = itertools.pairwise([0, *sorted(places), SIZE])
    return [pf.tree.map(lambda x, a=a, b=b: x[a:b], batch) for a, b in edges]


def losses(loss, metrics, batches, dtype=torch.float64):
    model = scaling(dtype)
    loss_fn = pf.supervised(model, loss, metrics)
    return [loss_fn(model.params, {}, batch, KEY, train=False) for batch in batches]


def tallied(loss, metrics, batches, dtype=torch.float64):
    tally = pf.metrics.Tally()
    for one in losses(loss, metrics, batches, dtype):
        tally.add(one)
    return tally.values()


def measured(metrics, batches, loss=lambda output, target: torch.zeros(())):
    values = tallied(loss, metrics, batches)
    del values["loss"]
    return values


def training(loss, metrics=(), *, accumulate=False, log_sums=True, dtype=torch.float64):
    model, optimizer = scaling(dtype), pf.optim.sgd(0.1)
    grad_fn = pf.gradient(pf.supervised(model, loss, metrics))
    step = pf.make_train_step(pf.accumulate(grad_fn) if accumulate else grad_fn, optimizer, log_sums=log_sums)
    return step, pf.init_state(model.params, optimizer)
