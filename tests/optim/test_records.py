"""Optimizers and schedules can be looked into, and pickle."""

import dataclasses
import pickle
import types

import pytest
import torch

import purefit as pf
from purefit import optim
from tests.helpers import assert_close, assert_identical

SCHEDULES = [
    optim.constant(0.1),
    optim.warmup(optim.cosine(0.1, 5), 2),
    optim.inverse_sqrt(0.1, 2),
    optim.step_decay(0.1, 2),
    optim.step_decay(0.1, milestones=[1]),
    optim.warm_restarts(0.1, 1, 2),
    optim.one_cycle(0.1, 10, three_phase=True),
    optim.join([0.1, optim.linear(0.1, 0.0, 4), optim.exponential(0.1, 0.5)], [1, 2]),
]
NAMES = ["adadelta", "adagrad", "adam", "adamax", "adamw", "lion", "muon", "nadam", "radam", "rmsprop"]
OPTIMIZERS = [
    *map(optim.resolve, NAMES),
    *map(optim.sgd, SCHEDULES),
    optim.chain(optim.negate(), optim.clip_by_value(0.5), optim.sgd(0.1, 0.9, nesterov=True)),
    optim.chain(optim.clip_by_global_norm(1.0), optim.adam(amsgrad=True), optim.moving_average(debias=True)),
    optim.by_path({"a": optim.rmsprop(centered=True)}, default=optim.set_to_zero()),
]


def three_updates(optimizer):
    params = {"a": torch.arange(6.0).view(2, 3), "b": torch.eye(2)}
    state = optimizer.init(params)
    for _ in range(3):
        updates, state = optimizer.update(pf.tree.map(torch.cos, params), state, params)
        params = optim.apply_updates(params, updates)
    return params, state


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_a_pickled_optimizer_makes_the_same_updates(optimizer):
    assert_identical(three_updates(pickle.loads(pickle.dumps(optimizer))), three_updates(optimizer))


def test_groups_that_were_taken_over_pickle():
    named = {"a": torch.nn.Parameter(torch.ones(2, 3)), "b": torch.nn.Parameter(torch.eye(2))}
    groups = [{"params": [named["a"]], "lr": 0.5}, {"params": [named["b"]]}]
    optimizer = optim.resolve(torch.optim.AdamW(groups), named)
    assert_identical(three_updates(pickle.loads(pickle.dumps(optimizer))), three_updates(optimizer))


def test_a_chain_shows_its_links_and_a_rule_its_settings():
    clip, rate = optim.clip_by_global_norm(1.0), optim.cosine(0.1, 5)
    optimizer = optim.chain(clip, optim.sgd(rate))
    _, update = optimizer
    assert update.links[0] is clip and clip.update.settings == {"max_norm": 1.0}
    assert rate.settings["steps"] == 5
    assert repr(optimizer) == (
        "chain(clip_norm(max_norm=1.0), "
        "chain(learning_rate(learning_rate=cosine(peak=0.1, steps=5, end=0.0))))"
    )
    with pytest.raises(dataclasses.FrozenInstanceError):
        update.links = ()


@pytest.mark.parametrize("changed", ["factor", "rate", "gain"])
def test_jit_sees_a_change_in_what_a_users_rule_or_schedule_reads(changed):
    values = types.SimpleNamespace(factor=1.0, rate=0.1, gain=1.0)

    def rule(grads, state, params):
        return grads * values.factor, {}

    class Gain:
        def __call__(self, grads, state, params):
            return grads * values.gain, {}

    rate = optim.warmup(lambda step: values.rate + 0.0 * step, 2)
    links = optim.from_rule(rule), optim.from_rule(Gain()), optim.sgd(rate)
    optimizer = optim.chain(*links)
    step = pf.make_train_step(pf.gradient(lambda p, b, x, key: pf.Loss((p * x).sum(), 2)), optimizer)
    jitted, state, x = (
        pf.jit(step, backend="aot_eager"),
        pf.init_state(torch.ones(2), optimizer),
        torch.ones(2),
    )
    before = jitted(state, x)[0]
    setattr(values, changed, 3.0)
    assert_close(jitted(state, x)[0], step(state, x)[0], 1e-6)
    assert not torch.equal(jitted(state, x)[0].params, before.params)
