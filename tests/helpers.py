"""A small regression problem, and comparisons of trees."""

from contextlib import contextmanager

import torch

import purefit as pf


def assert_identical(actual, expected):
    assert_close(actual, expected, 0)


def assert_close(actual, expected, tolerance=1e-12):
    actual, expected = pf.tree.flatten(actual), pf.tree.flatten(expected)
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)


def with_gradients(fn, inputs):
    """`fn(*inputs)`, and the gradients of a fixed weighted sum of it."""
    inputs = [x.detach().requires_grad_() for x in inputs]
    result = fn(*inputs)
    weights = pf.random.normal(pf.random.key(5), result.shape).bfloat16().to(result.dtype)
    return result.detach(), list(torch.autograd.grad(result, inputs, weights))


@contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def mlp_params(seed=0, dtype=torch.float64):
    keys = pf.random.split(pf.random.key(seed))
    params = {"hidden": pf.nn.init_linear(keys[0], 3, 8), "output": pf.nn.init_linear(keys[1], 8, 1)}
    return pf.tree.cast(params, dtype)


def examples(count, seed=0, dtype=torch.float64):
    x = pf.random.normal(pf.random.key(1000 + seed), (count, 3), dtype=dtype)
    return x, x.sum(-1).sin()


def squared_error(params, buffers, batch, key, dropout=0.0):
    x, y = batch
    hidden = pf.random.dropout(key, pf.nn.linear(params["hidden"], x).tanh(), dropout)
    errors = pf.nn.linear(params["output"], hidden)[:, 0] - y
    return pf.Loss(errors.square().sum(), len(y), metrics={"absolute_error": errors.abs().sum()})


def noisy_error(params, buffers, batch, key):
    return squared_error(params, buffers, batch, key, dropout=0.25)


def problem(loss_fn=noisy_error, *, accumulate=False, seed=0, dtype=torch.float64):
    """A step with clipping and a schedule, and its first state."""
    optimizer = pf.optim.chain(pf.optim.clip_by_global_norm(1.0), pf.optim.adamw(pf.optim.warmup(0.01, 5)))
    grad_fn = pf.accumulate(pf.gradient(loss_fn)) if accumulate else pf.gradient(loss_fn)
    return pf.make_train_step(grad_fn, optimizer), pf.init_state(mlp_params(dtype=dtype), optimizer, seed)


def fold(step, state, batches):
    for batch in batches:
        state, _ = step(state, batch)
    return state


class Graphs(list):
    """A `torch.compile` backend that keeps each graph's size, and runs it as it is."""

    __hash__ = object.__hash__
    __eq__ = object.__eq__

    def __bool__(self):
        return True

    def __call__(self, graph, inputs):
        self.append(len(graph.graph.nodes))
        return graph.forward
