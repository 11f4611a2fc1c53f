import functools

import jax
import numpy as np
import optax
import pytest
import torch
from torch.optim.swa_utils import get_ema_multi_avg_fn

import purefit as pf
from purefit import optim
from tests.helpers import assert_close, examples, mlp_params, squared_error


@functools.cache
def batch(number):
    return examples(4, number)


def gradient_at(params, number):
    return pf.gradient(squared_error)(params, {}, batch(number), pf.random.key(0))[0]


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
    ("Adam", {"lr": 0.02, "betas": (0.8, 0.7), "amsgrad": True, "weight_decay": 0.1}),
    ("Adam", {"weight_decay": 0.1, "decoupled_weight_decay": True}),
    ("AdamW", {"lr": 0.02, "betas": (0.8, 0.7), "eps": 1e-3, "amsgrad": True}),
    ("Adamax", {}),
    ("Adamax", {"lr": 0.02, "betas": (0.8, 0.9), "eps": 1e-3, "weight_decay": 0.1}),
    ("NAdam", {}),
    ("NAdam", {"lr": 0.02, "betas": (0.8, 0.9), "eps": 1e-3, "weight_decay": 0.1, "momentum_decay": 0.1}),
    ("NAdam", {"weight_decay": 0.1, "decoupled_weight_decay": True}),
    ("RAdam", {}),
    ("RAdam", {"lr": 0.02, "betas": (0.8, 0.9), "eps": 1e-3, "weight_decay": 0.1}),
    ("RAdam", {"betas": (0.9, 0.6), "weight_decay": 0.1, "decoupled_weight_decay": True}),
    ("RMSprop", {}),
    ("RMSprop", {"lr": 0.002, "alpha": 0.9, "eps": 1e-3, "weight_decay": 0.1, "momentum": 0.7}),
    ("RMSprop", {"centered": True}),
    ("Adagrad", {}),
    (
        "Adagrad",
        {"lr": 0.1, "lr_decay": 0.1, "weight_decay": 0.1, "initial_accumulator_value": 2, "eps": 0.1},
    ),
    ("Adadelta", {}),
    ("Adadelta", {"lr": 0.5, "rho": 0.7, "eps": 1e-3, "weight_decay": 0.1}),
]


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize(("name", "settings"), TWINS, ids=str)
def test_equal_to_torch_over_50_steps(name, settings):
    renamed = {"learning_rate" if key == "lr" else key: value for key, value in settings.items()}
    ours = our_path(getattr(optim, name.lower())(**renamed))
    theirs = torch_path(functools.partial(getattr(torch.optim, name), **settings))
    for (params, _), expected in zip(ours, theirs, strict=True):
        assert pf.tree.norm(pf.tree.map(torch.sub, params, expected)) < 1e-10


def matrices(seed, dtype=torch.float64):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(shape, generator=generator, dtype=dtype) for shape in [(3, 8), (8, 3), (4, 4)]]


def on_matrices(optimizer, dtype=torch.float64, steps=50):
    params = matrices(0, dtype)
    state = optimizer.init(params)
    for seed in range(1, steps + 1):
        updates, state = optimizer.update(matrices(seed, dtype), state, params)
        params = optim.apply_updates(params, updates)
    return params


def on_matrices_in_torch(make_optimizer, dtype=torch.float64, steps=50):
    params = matrices(0, dtype)
    optimizer = make_optimizer(params)
    for seed in range(1, steps + 1):
        for param, grad in zip(params, matrices(seed, dtype), strict=True):
            param.grad = grad
        optimizer.step()
    return params


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"weight_decay": 0.0, "momentum": 0.8, "nesterov": False, "adjust_lr_fn": "match_rms_adamw"},
        {"ns_coefficients": (1.5, -0.5, 0.0), "ns_steps": 3, "eps": 2.1},
    ],
    ids=str,
)
def test_muon_equals_torch(settings):
    expected = on_matrices_in_torch(functools.partial(torch.optim.Muon, **settings))
    assert_close(on_matrices(optim.muon(**settings)), expected)


@pytest.mark.parametrize("shape", [(3, 7), (7, 3)])
def test_muon_in_a_wider_type_is_its_polynomial_of_the_singular_values(shape):
    grad = torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    left, values, right = torch.linalg.svd(grad / grad.norm(), full_matrices=False)
    for _ in range(5):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    muon = optim.muon(1.0, weight_decay=0.0, ns_dtype=torch.float64)
    expected = -(left * values @ right) * max(1, shape[0] / shape[1]) ** 0.5
    assert_close(muon.update(grad, muon.init(grad), grad)[0], expected, 1e-10)


def test_radam_leaves_its_warm_up_on_the_same_step_in_float32():
    expected = on_matrices_in_torch(functools.partial(torch.optim.RAdam, lr=0.1), torch.float32, 10)
    assert_close(on_matrices(optim.radam(0.1), torch.float32, 10), expected, 1e-5)


def test_centered_rmsprop_survives_a_steady_gradient():
    optimizer, grad = optim.rmsprop(alpha=0.6, centered=True), torch.linspace(0.1, 3, 100)
    state = optimizer.init(grad)
    for _ in range(60):
        update, state = optimizer.update(grad, state, grad)
        assert update.isfinite().all()


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [({}, {}), ({"betas": (0.7, 0.9), "weight_decay": 0.2}, {"b1": 0.7, "b2": 0.9, "weight_decay": 0.2})],
    ids=["default", "other"],
)
def test_lion_equals_optax(ours, theirs):
    with jax.enable_x64(), jax.default_device(jax.devices("cpu")[0]):
        optimizer, params = optax.lion(0.01, **theirs), [x.numpy() for x in matrices(0)]
        state, update = optimizer.init(params), jax.jit(optimizer.update)
        for seed in range(1, 51):
            updates, state = update([x.numpy() for x in matrices(seed)], state, params)
            params = [param + np.asarray(change) for param, change in zip(params, updates, strict=True)]
    assert_close(on_matrices(optim.lion(0.01, **ours)), [torch.from_numpy(x) for x in params])


def test_clipping_by_value_equals_torch():
    *_, (params, _) = our_path(optim.chain(optim.clip_by_value(0.3), optim.sgd(0.02)))
    clip = functools.partial(torch.nn.utils.clip_grad_value_, clip_value=0.3)
    *_, expected = torch_path(functools.partial(torch.optim.SGD, lr=0.02), clip)
    assert_close(params, expected)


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
        (lambda: optim.adam(betas=(0.9,)), "betas must be a pair"),
        (lambda: optim.muon(adjust_lr_fn="rms"), "adjust_lr_fn"),
        (lambda: optim.muon(ns_dtype="fp32"), "ns_dtype"),
        (lambda: optim.muon().init({"layer": {"bias": torch.ones(2)}}), r"'layer\.bias'.*by_path"),
        (lambda: optim.scale_learning_rates(optim.negate().init(torch.ones(1)), 0.5), "no learning_rate"),
        (lambda: optim.sgd(nesterov=True), "needs a momentum"),
        (lambda: optim.chain(optim.sgd(), optim.adam), "argument 2"),
        (lambda: optim.averaged_params(optim.sgd().init(torch.ones(1))), "moving_average"),
    ],
)
def test_bad_settings_are_named(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()
