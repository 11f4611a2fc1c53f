"""Derivatives through train steps, against central differences in float64."""

import functools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import purefit as pf
from purefit import optim
from tests.helpers import (
    assert_close,
    assert_identical,
    examples,
    fold,
    mlp_params,
    noisy_error,
    squared_error,
)

KEY, GRAD_FN = pf.random.key(0), pf.gradient(noisy_error)
BATCHES, VALID = [examples(5, seed) for seed in range(3)], examples(7, 9)
PARAMS = {**mlp_params(), "unused": torch.ones(2, dtype=torch.float64)}  # whose gradient is zero throughout
RATE = torch.tensor(0.05, dtype=torch.float64)
OPTIMIZERS = {
    "sgd": optim.sgd(),
    "nesterov": optim.sgd(momentum=0.9, nesterov=True, weight_decay=0.1),
    "adam": optim.adam(),
    "adamw": optim.adamw(),
    "amsgrad": optim.adam(amsgrad=True),
    "adamax": optim.adamax(),
    "nadam": optim.nadam(),
    "radam": optim.radam(betas=(0.9, 0.9)),
    "rmsprop": optim.rmsprop(momentum=0.5),
    "centered": optim.rmsprop(centered=True),
    "adagrad": optim.adagrad(lr_decay=0.1),
    "adadelta": optim.adadelta(),
    "lion": optim.lion(),
    "norm clipped": optim.chain(optim.clip_by_global_norm(0.1), optim.adam(), optim.moving_average()),
    "value clipped": optim.chain(optim.clip_by_value(0.1), optim.sgd()),
    "by path": optim.by_path({"hidden": optim.adam()}, default=optim.sgd(0.1)),
}


def assert_derivative(fn, point, seed=0):
    """Along a random direction in each of the point's parts, so that none can hide behind another."""
    grads = torch.func.grad(fn)(point)
    assert all(leaf.isfinite().all() for leaf in pf.tree.leaves(grads))
    generator = torch.Generator().manual_seed(seed)
    for name, part in point.items():
        way = pf.tree.map(lambda x: torch.randn(x.shape, dtype=x.dtype, generator=generator), part)
        ends = [pf.tree.map(lambda x, d, h=h: x + h * d, part, way) for h in (1e-6, -1e-6)]
        expected = (fn({**point, name: ends[0]}) - fn({**point, name: ends[1]})) / 2e-6
        found = sum(pf.tree.leaves(pf.tree.map(lambda grad, d: (grad * d).sum(), grads[name], way)))
        torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-8, msg=f"{name}: {found} {expected}")
    return grads


def after_training(optimizer, batches=BATCHES, grad_fn=GRAD_FN, wrap=lambda step: step):
    """The validation loss as a function of the first parameters and of any hyper-parameters."""
    step, first = wrap(pf.make_train_step(grad_fn, optimizer)), pf.init_state(PARAMS, optimizer)

    def valid_loss(point):
        settings = {name: value for name, value in point.items() if name != "params"}
        opt_state = optim.with_hyperparameters(first.opt_state, **settings)
        state = fold(step, first.replace(params=point["params"], opt_state=opt_state), batches)
        return squared_error(state.params, {}, VALID, KEY).value + state.params["unused"].sum()

    return valid_loss


POINT = {"params": PARAMS, "learning_rate": RATE}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_by_the_first_parameters_and_the_learning_rate(name):
    batches = BATCHES * 3 if name == "radam" else BATCHES  # it adapts only from its sixth step
    grads = assert_derivative(after_training(OPTIMIZERS[name], batches), POINT)
    assert grads["learning_rate"] != 0


@settings(max_examples=4)
@given(st.integers(0, 1000), st.floats(0.01, 0.2), st.floats(0.1, 0.95), st.floats(0.05, 3))
def test_by_the_other_settings_of_a_clipped_and_scheduled_adam(seed, scale, beta, max_norm):
    optimizer = optim.chain(optim.clip_by_global_norm(1.0), optim.adamw(optim.warmup(1.0, 2)))
    settings = {"learning_rate_scale": scale, "max_norm": max_norm, "weight_decay": 0.1}
    settings |= {"beta1": beta, "beta2": beta}
    point = {name: torch.tensor(value, dtype=torch.float64) for name, value in settings.items()}
    valid_loss = after_training(optimizer, [examples(5, seed), examples(5, seed + 1)])
    assert_derivative(lambda point: valid_loss({"params": PARAMS, **point}), point, seed)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
@pytest.mark.parametrize("name", [*OPTIMIZERS, "muon"])
def test_no_nan_where_the_whole_gradient_is_zero(name, dtype):
    optimizer = optim.chain(optim.clip_by_global_norm(1.0), OPTIMIZERS.get(name) or optim.muon())
    step = pf.make_train_step(pf.gradient(lambda w, *_: pf.Loss(w["hidden"].square().sum(), 1)), optimizer)
    first = pf.init_state({"hidden": torch.zeros(2, 2, dtype=dtype)}, optimizer)

    def outcome(params, rate):
        opt_state = optim.with_hyperparameters(first.opt_state, learning_rate=rate)
        state, logs = step(first.replace(params=params, opt_state=opt_state), None)
        return state.params["hidden"].sum() + logs["grad_norm"]

    grads, by_rate = torch.func.grad(outcome, (0, 1))(first.params, RATE.to(dtype))
    assert grads["hidden"].isfinite().all() and by_rate == 0


@pytest.mark.parametrize("name", ["sgd", "norm clipped"])
def test_a_skipped_update_is_the_identity(name):
    x, y = BATCHES[1]
    batches = [BATCHES[0], (x, y * torch.nan), examples(0), BATCHES[2]]
    safe = after_training(OPTIMIZERS[name], batches, wrap=optim.differentiable)
    assert_derivative(safe, POINT)
    assert_identical(safe(POINT), after_training(OPTIMIZERS[name], batches)(POINT))


def test_through_accumulation_and_clipped_examples_with_noise():
    clipped = pf.per_example.clipped(noisy_error, 1.0, chunk_size=3)
    grad_fn = pf.per_example.add_noise(pf.accumulate(clipped), 0.1)
    assert_derivative(after_training(optim.sgd(), [BATCHES[:2]], grad_fn), POINT)


def test_by_the_data_through_a_module_with_fused_attention():
    torch.manual_seed(0)
    model = pf.from_module(nn.TransformerEncoderLayer(4, 2, 4, 0.0, "gelu", batch_first=True).double())
    loss_fn, optimizer = pf.supervised(model, "mse"), optim.sgd(0.5)
    step = optim.differentiable(pf.make_train_step(pf.gradient(loss_fn), optimizer))
    first = pf.init_state(model.params, optimizer)
    x, y, other = pf.random.normal(KEY, (3, 2, 3, 4), dtype=torch.float64)
    assert_derivative(
        lambda p: loss_fn(step(first, (p["x"], y))[0].params, {}, (other, y), KEY).value, {"x": x}
    )


def test_maml_as_a_loss_function_eager_and_compiled():
    inner = optim.sgd(0.1)
    adapt, blank = pf.make_train_step(GRAD_FN, inner), pf.init_state(PARAMS, inner)

    def maml(params, buffers, tasks, key):
        def one_task(task, key):
            adapted = adapt(blank.replace(params=params, key=key), task[0])[0]
            return squared_error(adapted.params, buffers, task[1], key).value

        return pf.Loss(pf.tree.vmap(one_task, tasks, pf.random.split(key)).sum(), 2)

    tasks = pf.tree.stack([(BATCHES[0], BATCHES[1]), (BATCHES[2], BATCHES[0])])
    expected = assert_derivative(
        lambda point: maml(point["params"], {}, tasks, KEY).total, {"params": PARAMS}
    )
    compiled = pf.jit(pf.gradient(maml), backend="aot_eager")
    assert_close(compiled(PARAMS, {}, tasks, KEY)[0], expected["params"])


def test_backward_gives_the_same_through_eager_and_jitted_steps():
    expected = torch.func.grad(after_training(optim.sgd()))(POINT)
    jit = functools.partial(pf.jit, backend="eager")
    assert_close(torch.func.grad(after_training(optim.sgd(), wrap=jit))(POINT), expected)
    for wrap in (lambda step: step, lambda step: jit(optim.differentiable(step))):
        point = pf.tree.map(lambda x: x.clone().requires_grad_(), POINT)
        after_training(optim.sgd(), BATCHES, wrap=wrap)(point).backward()
        assert_close(pf.tree.map(lambda x: x.grad, point), expected)


@pytest.mark.parametrize("wrap", [pf.accumulate, lambda fn: lambda p, b, batch, key: fn(p, b, batch[0], key)])
def test_ordinary_training_keeps_no_graph(wrap):
    net, optimizer = nn.Sequential(nn.Linear(3, 1), nn.BatchNorm1d(1)).double(), OPTIMIZERS["norm clipped"]
    step = pf.make_train_step(wrap(pf.gradient(pf.supervised(net, "mse", ["mae"]))), optimizer, log_sums=True)
    first = pf.init_state(dict(net.named_parameters()), optimizer, buffers=dict(net.named_buffers()))
    for result in pf.train(step, first, BATCHES, 2, micro_batches=2):
        assert not any(leaf.requires_grad for leaf in pf.tree.leaves(result))


def test_differentiable_names_the_logs_that_it_needs():
    with pytest.raises(ValueError, match="'nonfinite' and 'weight'"):
        optim.differentiable(lambda state, batch: (state, {}))(PARAMS, BATCHES[0])
