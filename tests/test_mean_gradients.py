import jax
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import purefit as pf
from tests.helpers import assert_close, examples, mlp_params, squared_error

KEY = pf.random.key(0)


def test_it_is_jaxs_value_and_grad():
    w, x = torch.tensor([0.5, -2.0]), pf.random.normal(KEY, (5, 2))
    value, expected = jax.value_and_grad(lambda w: ((x.numpy() @ w) ** 2).mean())(w.numpy())
    grad_fn = pf.mean_gradient(lambda w, buffers, x, key: pf.Loss((x @ w).square().sum(), len(x)))
    for fn in (grad_fn, pf.jit(grad_fn, backend="aot_eager")):
        grads, loss = fn(w, {}, x, KEY)
        assert [*grads.tolist(), float(loss.value)] == pytest.approx([*expected.tolist(), float(value)], 1e-5)


@given(st.lists(st.integers(1, 5), min_size=1, max_size=4))
def test_accumulated_it_is_the_mean_over_all_examples(sizes):
    params, (x, y) = mlp_params(), examples(sum(sizes))
    parts = list(zip(x.split(sizes), y.split(sizes), strict=True))
    grads, loss = pf.accumulate(pf.mean_gradient(squared_error))(params, {}, parts, KEY)
    whole = squared_error(params, {}, (x, y), KEY)
    assert_close(grads, torch.func.grad(lambda p: squared_error(p, {}, (x, y), KEY).total / len(y))(params))
    assert_close((loss.value, loss.metric_values()), (whole.value, whole.metric_values()))


def test_a_step_does_not_divide_again():
    state = pf.init_state(mlp_params(), optimizer := pf.optim.sgd(0.1))
    steps = [pf.make_train_step(make(squared_error), optimizer) for make in (pf.mean_gradient, pf.gradient)]
    assert_close(*(step(state, examples(7))[0] for step in steps))


def test_a_mean_over_nothing_and_a_mean_of_means():
    grad_fn = pf.mean_gradient(lambda w, buffers, x, key: pf.Loss.mean((w * x).sum() / len(x), len(x)))
    grads, loss = grad_fn(torch.ones(()), {}, torch.ones(0), KEY)
    assert (grads, loss.value, loss.weight) == (0, 0, 0)
    with pytest.raises(pf.ConfigError, match=r"inside pf\.accumulate"):
        pf.accumulate(lambda *arguments: grad_fn(*arguments))(torch.ones(()), {}, [torch.ones(1)], KEY)
