"""Training a module with purefit and with an ordinary loop."""

import copy
import random
import warnings
from contextlib import contextmanager

import numpy as np
import torch
from torch import nn
from torch.nn import functional

import purefit as pf
from tests.helpers import assert_identical

KEY = pf.random.key(0)


class Net(nn.Module):
    """A module from `forward(self, ...)` and its members."""

    def __init__(self, forward, **members):
        super().__init__()
        self.function = forward
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def build(make):
    torch.manual_seed(0)
    return make().double()


def normal(*shape, seed=0):
    return pf.random.normal(pf.random.key(seed), shape, dtype=torch.float64)


def training(model, loss="mse", *, accumulate=False, seed=0, **options):
    model = pf.module.as_model(model)
    optimizer, grad_fn = pf.optim.sgd(0.1), pf.gradient(pf.supervised(model, loss, **options))
    step = pf.make_train_step(pf.accumulate(grad_fn) if accumulate else grad_fn, optimizer)
    return step, pf.init_state(model.params, optimizer, seed, model.buffers)


def values(net, state):
    return pf.state_dict(pf.from_module(net).replace(params=state.params, buffers=state.buffers))


def ordinary_loop(net, batches, loss=functional.mse_loss, train=True):
    net = copy.deepcopy(net).train(train)
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    for x, y in batches:
        optimizer.zero_grad()
        output = net(**x) if isinstance(x, dict) else net(*x) if type(x) is tuple else net(x)
        loss(output, y).backward()
        optimizer.step()
    return dict(net.state_dict())


@contextmanager
def eager_warnings():
    """Gives a list that afterwards holds the message of each `EagerWarning`."""
    messages = []
    with warnings.catch_warnings(record=True) as told:
        warnings.simplefilter("always")
        yield messages
    messages += [str(warning.message) for warning in told if warning.category is pf.EagerWarning]


@contextmanager
def untouched(net, *trees):
    """Checks the module, the trees and the global generators."""

    def objects():
        members = [(name, x) for layer in net.modules() for name, x in vars(layer).items()]
        return [*members, *net.named_parameters(), *net.named_buffers()]

    def tensors():
        return pf.tree.copy((list(net.parameters()), list(net.buffers()), trees, torch.get_rng_state()))

    def generators():
        return random.getstate(), np.random.get_state()[1].tolist(), np.random.get_state()[2]

    before = objects(), tensors(), generators()
    yield
    assert [(name, id(x)) for name, x in objects()] == [(name, id(x)) for name, x in before[0]]
    assert_identical(tensors(), before[1])
    assert generators() == before[2]
    assert all(parameter.grad is None for parameter in net.parameters())
