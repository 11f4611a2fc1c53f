"""A criterion finds the module as an ordinary loop would leave it."""

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import purefit as pf
from tests.helpers import assert_close
from tests.module.common import KEY, Net, build, eager_warnings, normal, training, untouched, values

X, Y = normal(6, 3), normal(6, 3, seed=1)
WAYS = {
    "eager": lambda step: step,
    "jit": lambda step: pf.jit(step, backend="eager"),
    "torch.compile": lambda step: torch.compile(step, fullgraph=True, backend="aot_eager"),
}


def noting(self, x):
    hidden = self.first(x)
    self.kl = hidden.square().mean()
    return self.second(hidden.tanh())


def weight_decay(net):
    return sum(weight.square().sum() for weight in net.parameters())


def with_layers(forward):
    return lambda: Net(forward, first=nn.Linear(3, 4), second=nn.Linear(4, 3))


CASES = {
    "plain layers": (lambda: nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 3)), weight_decay),
    "a term that forward sets": (with_layers(noting), lambda net: net.kl),
    "one weight": (with_layers(noting), lambda net: net.first.weight.abs().sum()),
    "checkpointed": (
        with_layers(lambda self, x: checkpoint(self.second, self.first(x), use_reentrant=False)),
        weight_decay,
    ),
}


def with_penalty(name):
    make, penalty = CASES[name]
    net = build(make)
    return net, lambda output, target: functional.mse_loss(output, target) + 0.1 * penalty(net)


def by_a_loop(name, steps):
    net, criterion = with_penalty(name)
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    for _ in range(steps):
        optimizer.zero_grad()
        criterion(net(X), Y).backward()
        optimizer.step()
    return dict(net.state_dict()), criterion(net(X), Y).item()


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", CASES)
def test_a_term_that_the_criterion_reads_from_the_module_acts(name, way):
    net, criterion = with_penalty(name)
    step, state = training(net, criterion)
    step = WAYS[way](step)
    with untouched(net), eager_warnings() as told:
        for _ in range(3):
            state, _ = step(state, (X, Y))
    assert_close(values(net, state), by_a_loop(name, 3)[0])
    assert not told


@pytest.mark.parametrize("name", CASES)
def test_fit_validates_with_the_term_of_the_trained_weights(name):
    net, criterion = with_penalty(name)
    run = pf.fit(net, pf.optim.sgd(0.1), criterion, (X, Y), (X, Y), epochs=3, progress=False)
    assert run.history[-1]["val_loss"] == pytest.approx(by_a_loop(name, 3)[1])


def test_the_term_acts_under_vmap():
    net, criterion = with_penalty("a term that forward sets")
    step, state = training(net, criterion)
    with untouched(net):
        states, _ = torch.func.vmap(step, (0, None))(pf.tree.stack([state, state]), (X, Y))
    assert_close(values(net, pf.sweep.member(states, 1)), by_a_loop("a term that forward sets", 1)[0])


def test_the_module_gets_its_values_back_when_the_criterion_fails():
    net = build(with_layers(noting))
    step, state = training(net, lambda output, target: 1 / 0)
    with untouched(net), pytest.raises(ZeroDivisionError):
        step(state, (X, Y))


@pytest.mark.parametrize("way", ["eager", "jit"])
def test_a_loss_that_calls_the_module_itself_is_refused(way):
    net = build(lambda: nn.Linear(3, 3))
    grad_fn = pf.gradient(lambda params, buffers, x, key: pf.Loss(net(x).square().sum(), len(x)))
    with pytest.raises(pf.ConfigError, match=r"model\.apply"):
        WAYS[way](grad_fn)(pf.from_module(net).params, {}, X, KEY)


@pytest.mark.parametrize("shares", [False, True])
def test_modules_that_a_model_calls_in_turn_all_hold_its_values_and_get_their_own_back(shares):
    layers = build(lambda: nn.ModuleList([nn.Linear(3, 3), nn.Linear(3, 3)]))
    first, second = pf.from_module(layers[0]), pf.from_module(nn.Sequential(layers[0 if shares else 1]))

    def apply(params, buffers, key, x, train):
        for _ in range(3):
            x = first.apply(params[0], {}, key, x, train=train)[0]
            x = second.apply(params[1], {}, key, x, train=train)[0]
        return x, buffers

    model = pf.Model(pf.tree.map(torch.ones_like, [first.params, second.params]), {}, apply)
    loss_fn = pf.supervised(model, lambda output, target: layers[0].bias.sum())
    with untouched(layers):
        assert loss_fn(model.params, {}, (X, Y), KEY).value == 3
