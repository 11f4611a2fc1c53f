from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import purefit as pf
from tests.helpers import assert_close, fold
from tests.module.common import (
    KEY,
    Net,
    build,
    normal,
    ordinary_loop,
    training,
    untouched,
    values,
)

X, Y = normal(6, 3), normal(6, 3, seed=1)


class Cube(torch.autograd.Function):
    """With a backward pass that is not the derivative, so that leaving it out shows."""

    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(context, grad):
        return -(context.saved_tensors[0] ** 2) * grad


def checkpointed(reentrant, dropout=0.0, wrap=lambda y: y):
    def forward(self, x):
        return wrap(checkpoint(self.block, self.first(x), use_reentrant=reentrant))

    block = nn.Sequential(nn.Linear(3, 5), nn.Dropout(dropout), nn.Tanh(), nn.Linear(5, 3))
    return Net(forward, first=nn.Linear(3, 3), block=block)


REFUSED = {
    "checkpoint": lambda: checkpointed(False),
    "reentrant": lambda: checkpointed(True),
    "function": lambda: Net(lambda self, x: Cube.apply(self.layer(x).tanh()), layer=nn.Linear(3, 3)),
}


@pytest.mark.parametrize("accumulate", [False, True])
@pytest.mark.parametrize("name", REFUSED)
def test_what_torch_func_refuses_trains_as_in_an_ordinary_loop(name, accumulate):
    net = build(REFUSED[name])
    expected = ordinary_loop(net, [(X, Y)] * 3)
    batches = [[(X[:1], Y[:1]), (X[1:], Y[1:])] if accumulate else (X, Y)] * 3
    step, state = training(net, accumulate=accumulate)
    with untouched(net, state):
        for run in pf.jit(step, backend="aot_eager"), step:
            assert_close(values(net, fold(run, state, batches)), expected)


def assert_gradient_is_the_slope(loss_fn, params):
    grad_fn = pf.gradient(loss_fn)
    direction = pf.tree.map(lambda leaf: normal(*leaf.shape, seed=2), params)

    def total(distance):
        return grad_fn(pf.tree.map(lambda x, d: x + distance * d, params, direction), {}, X, KEY)[1].total

    grads, _ = grad_fn(params, {}, X, KEY)
    slope = sum(pf.tree.leaves(pf.tree.map(lambda grad, d: (grad * d).sum(), grads, direction)))
    assert_close(slope, (total(1e-6) - total(-1e-6)) / 2e-6, 1e-7)


@pytest.mark.parametrize("reentrant", [False, True])
def test_each_call_is_recomputed_with_its_own_weights_and_masks(reentrant):
    net = build(lambda: checkpointed(reentrant, 0.5, wrap=lambda y: SimpleNamespace(y=y))).eval()
    model = pf.from_module(net)

    def loss_fn(params, buffers, x, key):
        for own, own_key in zip(params, pf.random.split(key), strict=True):
            x = x + model.apply(own, {}, own_key, x, train=True)[0].y
        return pf.Loss(x.square().sum(), 1)

    with untouched(net):
        assert_gradient_is_the_slope(loss_fn, [pf.tree.map(f, model.params) for f in (torch.cos, torch.neg)])


def checkpointed_whole(reentrant):
    model = pf.from_module(build(lambda: nn.Sequential(nn.Linear(3, 9), nn.Dropout(), nn.Linear(9, 3))))

    def loss_fn(params, buffers, x, key):
        x = x + params["2.bias"]
        y = checkpoint(lambda x: model.apply(params, {}, key, x, train=True)[0], x, use_reentrant=reentrant)
        return pf.Loss(y.square().sum(), 1)

    return model, loss_fn


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_around_a_whole_model(reentrant):
    model, loss_fn = checkpointed_whole(reentrant)
    assert_gradient_is_the_slope(loss_fn, model.params)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointed_dropout_is_the_same_under_jit(reentrant):
    step, state = training(build(lambda: checkpointed(reentrant, 0.5)))
    assert_close(pf.jit(step, backend="aot_eager")(state, (X, Y)), step(state, (X, Y)))


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_around_a_whole_model_is_the_same_under_jit(reentrant):
    model, loss_fn = checkpointed_whole(reentrant)
    grad_fn, arguments = pf.gradient(loss_fn), (model.params, {}, X, KEY)
    assert_close(pf.jit(grad_fn, backend="aot_eager")(*arguments), grad_fn(*arguments))


@pytest.mark.parametrize("train", [False, True])
def test_without_a_gradient_a_checkpointed_block_is_compiled(train):
    net = build(lambda: checkpointed(False, 0.5))
    model = pf.from_module(net)

    def call(params, key):
        return model.apply(params, {}, key, X, train=train)[0]

    with untouched(net):
        assert_close(pf.jit(call, backend="aot_eager")(model.params, KEY), call(model.params, KEY))


def test_dropout_outside_a_checkpoint_has_the_masks_of_the_other_route():
    block = build(lambda: checkpointed(False))
    plain = Net(lambda self, x: self.block(self.first(x)), first=block.first, block=block.block)
    (step, state), (plain_step, _) = (training(nn.Sequential(net, nn.Dropout())) for net in (block, plain))
    assert_close(step(state, (X, Y)), plain_step(state, (X, Y)))


def test_recomputing_does_not_count_a_batch_twice():
    net = build(lambda: checkpointed(False))
    net.block.insert(1, nn.BatchNorm1d(5).double())
    step, state = training(net)
    with untouched(net, state):
        assert step(state, (X, Y))[0].buffers["block.1.num_batches_tracked"] == 1


@pytest.mark.parametrize("name", REFUSED)
def test_plain_torch_compile_takes_the_step_whole(name):
    step, state = training(build(REFUSED[name]))
    compiled = torch.compile(step, fullgraph=True, backend="aot_eager")
    assert_close(compiled(state, (X, Y)), step(state, (X, Y)))


def test_a_draw_without_gradients_still_comes_from_the_key():
    def forward(self, x):
        with torch.no_grad():
            noise = torch.randn_like(x)
        return self.layer(x + noise)

    step, state = training(build(lambda: Net(forward, layer=nn.Linear(3, 3))))
    together = torch.func.vmap(step, (0, None))(pf.tree.stack([state]), (X, Y))
    assert_close(pf.tree.stack([step(state, (X, Y))]), together)
