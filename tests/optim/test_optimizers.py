import functools

import pytest
import torch
from torch.optim.swa_utils import get_ema_multi_avg_fn

import purefit as pf
from purefit import optim
from tests.helpers import assert_close, examples, mlp_params, squared_error


def gradient_at(params, number):
    return pf.gradient(squared_error)(params, {}, examples(4, number), pf.random.key(0))[0]


def our_path(optimizer):
    params = mlp_params()
    state = optimizer.init(params)
    for number in range(50):
        updates, state = optimizer.update(gradient_at(params, number), state, params)
        params = optim.apply_updates(params, updates)
        yield params, state


def torch_path(make_optimizer, clip=None):
    params = mlp_params()
    optimizer = make_optimizer(pf.tree.leaves(params))
    for number in range(50):
        pf.tree.map(lambda leaf, grad: setattr(leaf, "grad", grad), params, gradient_at(params, number))
        if clip:
            clip(pf.tree.leaves(params))
        optimizer.step()
        yield params


TWINS = [
    ("SGD", {}),
    ("SGD", {"lr": 0.01, "momentum": 0.9}),
    ("SGD", {"lr": 0.01, "momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1}),
    ("SGD", {"lr": 0.01, "momentum": 0.8, "nesterov": True}),
    ("Adam", {}),
    ("Adam", {"lr": 0.02, "betas": (0.8, 0.98), "eps": 1e-3, "weight_decay": 0.1}),
    ("AdamW", {}),
    ("AdamW", {"lr": 0.02, "betas": (0.0, 0.9), "weight_decay": 0.3}),
]


@pytest.mark.parametrize(("name", "settings"), TWINS, ids=str)
def test_equal_to_torch_over_50_steps(name, settings):
    renamed = {"learning_rate" if key == "lr" else key: value for key, value in settings.items()}
    ours = our_path(getattr(optim, name.lower())(**renamed))
    theirs = torch_path(functools.partial(getattr(torch.optim, name), **settings))
    for (params, _), expected in zip(ours, theirs, strict=True):
        assert_close(params, expected, 1e-10)


@pytest.mark.parametrize("max_norm", [0.1, 3.0, 1e6])
def test_clipping_equals_torch(max_norm):
    *_, (params, _) = our_path(optim.chain(optim.clip_by_global_norm(max_norm), optim.sgd(0.02)))
    clip = functools.partial(torch.nn.utils.clip_grad_norm_, max_norm=max_norm)
    *_, expected = torch_path(functools.partial(torch.optim.SGD, lr=0.02), clip)
    assert_close(params, expected)


def test_the_moving_average_equals_torch():
    expected = None
    for params, state in our_path(optim.chain(optim.adam(0.05), optim.moving_average(0.9))):
        expected = expected or pf.tree.leaves(pf.tree.copy(params))
        get_ema_multi_avg_fn(0.9)(expected, pf.tree.leaves(params), None)
        assert_close(pf.tree.leaves(optim.averaged_params(state)), expected)


def one_update(optimizer, state):
    return optimizer.update(torch.tensor(1.0), state, torch.tensor(0.0))[0].item()


def test_hyperparameters_are_read_and_set_by_name():
    optimizer = optim.chain(optim.clip_by_global_norm(10.0), optim.sgd(0.5), optim.sgd(2.0))
    state = optimizer.init(torch.tensor(0.0))
    assert optim.hyperparameters(state) == {"max_norm": 10, "learning_rate": 0.5, "learning_rate_2": 2}
    assert one_update(optimizer, optim.with_hyperparameters(state, learning_rate_2=8.0)) == 4
    assert one_update(optimizer, state) == 1
    with pytest.raises(ValueError, match=r"no hyper-parameter \['lr'\].*learning_rate"):
        optim.with_hyperparameters(state, lr=1.0)


def test_a_schedule_is_scaled_and_never_silently_overridden():
    optimizer = optim.sgd(optim.warmup(1.0, 4))
    state = optimizer.init(torch.tensor(0.0))
    assert one_update(optimizer, optim.with_hyperparameters(state, learning_rate_scale=0.5)) == -0.125
    with pytest.raises(ValueError, match="set learning_rate_scale"):
        optim.with_hyperparameters(state, learning_rate=0.1)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: optim.adam(-1.0), "learning_rate"),
        (lambda: optim.adam(float("nan")), "learning_rate"),
        (lambda: optim.adam("0.1"), "learning_rate"),
        (lambda: optim.adam(betas=(0.9, 1.0)), "beta2"),
        (lambda: optim.sgd(nesterov=True), "needs a momentum"),
        (lambda: optim.chain(optim.sgd(), optim.adam), "argument 2"),
        (lambda: optim.averaged_params(optim.sgd().init(torch.ones(1))), "moving_average"),
    ],
)
def test_bad_settings_are_named(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()
