"""Each step here has one planted fault, and most have a harmless NaN or infinity before it."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import purefit as pf
from tests.helpers import assert_identical


class Apply(nn.Module):
    def __init__(self, fn):
        super().__init__()
        self.fn = fn

    def forward(self, x):
        return self.fn(x)


def masked_softmax(x, mask):
    return (x + mask).softmax(-1)


MASK = torch.tensor([0, 0, 0, -math.inf])
HARMLESS = {
    "none": lambda x: x,
    "a mask from a closure": lambda x: masked_softmax(x, MASK),
    "masked_fill": lambda x: x.masked_fill(MASK < 0, -math.inf).softmax(-1),
    "the logarithm of a mask": lambda x: masked_softmax(x, (MASK == 0).float().log()),
    "a dropped branch": lambda x: x + torch.where(x > 0, x.detach().sqrt(), 0),
    "uninitialized memory": lambda x: torch.full_like(x, 0).copy_(torch.empty_like(x).copy_(x)),
}
FAULTS = {
    ("log", "forward"): lambda x: (-x.abs()).log(),
    ("exp", "forward"): lambda x: (x.abs() + 100).exp(),
    ("div", "forward"): lambda x: x / (x - x),
    ("sqrt", "backward"): lambda x: (x - x).sqrt(),
    ("acos", "backward"): lambda x: (x - x + 1).acos(),
    ("_softmax", "forward"): lambda x: x.masked_fill(x == x, -math.inf).softmax(-1),
}


# It divides zero by zero where a gradient is zero.
SIGN_DESCENT = pf.optim.Optimizer(
    lambda params: {},
    lambda grads, state, params, **_: (pf.tree.map(lambda g: -0.01 * g / g.abs(), grads), state),
)


def network(*middle):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(4, 4), nn.Sequential(*map(Apply, middle)), nn.Linear(4, 1))


def problem(net, optimizer=None, wrap=lambda grad_fn: grad_fn):
    model, optimizer = pf.from_module(net), optimizer or pf.optim.adam(0.01)
    step = pf.make_train_step(wrap(pf.gradient(pf.supervised(model, "mse"))), optimizer)
    x = pf.random.normal(pf.random.key(0), (6, 4))
    return step, pf.init_state(model.params, optimizer, buffers=model.buffers), (x, x.sum(1))


@settings(max_examples=30)
@given(
    st.lists(st.sampled_from(list(HARMLESS)), max_size=3),
    st.sampled_from(list(FAULTS)),
    st.lists(st.sampled_from(list(HARMLESS)), max_size=2),
)
def test_the_planted_fault_is_named_among_harmless_ones(before, fault, after):
    before, after = [HARMLESS[name] for name in before], [HARMLESS[name] for name in after]
    found = pf.find_nonfinite(*problem(network(*before, FAULTS[fault], *after)))
    assert (found.operation, found.phase) == fault
    assert (found.module, found.layer) == (f"Sequential.1.{len(before)}", "Apply")
    assert found.line == f"{__file__}:{FAULTS[fault].__code__.co_firstlineno}"


def test_a_step_that_is_well_has_no_culprit_and_nothing_changes():
    step, state, batch = problem(network(*HARMLESS.values()))
    state = state.replace(buffers={"best": torch.tensor(math.inf)})
    before, generator = pf.tree.copy((state, batch)), torch.get_rng_state()
    assert pf.find_nonfinite(step, state, batch) is None
    assert_identical((state, batch), before)
    assert torch.get_rng_state().equal(generator)


@pytest.mark.filterwarnings("ignore:Error detected in")
def test_it_agrees_with_torchs_anomaly_detection():
    net = network(HARMLESS["masked_fill"], lambda x: (x - x).sqrt() * 0 + x)
    _, _, (x, _) = arguments = problem(net)
    with pytest.raises(RuntimeError, match="SqrtBackward0"), torch.autograd.set_detect_anomaly(True):
        net(x).sum().backward()
    assert str(pf.find_nonfinite(*arguments)).startswith(
        "sqrt in the backward pass of Sequential.1.1 (Apply)"
    )


@pytest.mark.parametrize("fault", [("exp", "forward"), ("sqrt", "backward")])
@pytest.mark.parametrize("way", ["donating", "accumulating", "swept", "remat", "per example"])
def test_any_kind_of_step(way, fault):
    net = network(HARMLESS["masked_fill"], pf.remat(FAULTS[fault]) if way == "remat" else FAULTS[fault])
    step, state, batch = problem(net)
    if way == "donating":
        step = pf.jit(step, donate=True, backend="aot_eager")
    elif way == "accumulating":
        step, batch = problem(net, wrap=pf.accumulate)[0], [batch, batch]
    elif way == "swept":
        step, state = pf.sweep.vmap(step), pf.tree.stack([state, state])
    elif way == "per example":
        step = pf.make_train_step(pf.per_example.clipped(step.grad_fn.loss_fn, 1.0), step.optimizer)
    found = pf.find_nonfinite(step, state, batch)
    assert (found.operation, found.phase, found.module) == (*fault, "Sequential.1.1")
    assert not state.step.any()


def test_an_update_is_named_with_its_leaf():
    step, state, batch = problem(network(lambda x: x * 0), SIGN_DESCENT)
    found = pf.find_nonfinite(step, state, batch)
    assert (found.operation, found.phase, found.layer) == ("div", "update", "Linear")
    found = pf.find_nonfinite(*problem(network(lambda x: x * 100), pf.optim.sgd(3e38, weight_decay=0.1)))
    assert found.phase == "update" and found.leaf.startswith("state.params.") and "inf" in found.problem


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_what_was_given_is_named_with_the_layer_that_met_it(value):
    step, state, (x, y) = problem(network())
    found = pf.find_nonfinite(step, state, (x.numpy() * value, y))
    assert (found.source, found.operation, found.module) == ("batch[0]", "addmm", "Sequential.0")
    spoilt = state.replace(params={**state.params, "2.weight": state.params["2.weight"] * math.nan})
    found = pf.find_nonfinite(step, spoilt, (x, y))
    assert (found.source, found.module) == ("state.params.2.weight", "Sequential.2")


def test_a_function_of_the_users_and_an_error_that_nan_causes():
    class Broken(torch.autograd.Function):
        forward = staticmethod(lambda context, x: x + 1)
        backward = staticmethod(lambda context, grad: grad / 0)

    found = pf.find_nonfinite(*problem(network(Broken.apply)))
    assert (found.operation, found.phase, found.module) == ("BrokenBackward", "backward", "Sequential.1.0")
    refusing = network(FAULTS["log", "forward"], lambda x: torch.distributions.Normal(x, 1).mean)
    assert pf.find_nonfinite(*problem(refusing)).operation == "log"
    with pytest.raises(RuntimeError, match="shape"):
        pf.find_nonfinite(*problem(network(HARMLESS["masked_fill"], lambda x: x.view(5))))


def test_a_transformer_with_masks_in_its_batch():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)

        def forward(self, x, mask):
            return self.layer(x, mask)[:, -1, 0]

    step, state, (x, y) = problem(net := Net())
    batch = (x[:, None].repeat(1, 3, 1), nn.Transformer.generate_square_subsequent_mask(3)), y
    step = pf.make_train_step(pf.gradient(pf.supervised(net, "mse", count=lambda _: 6)), step.optimizer)
    assert pf.find_nonfinite(step, state, batch) is None
    huge = {"layer.linear2.weight": state.params["layer.linear2.weight"].sign() * 3e38}
    found = pf.find_nonfinite(step, state.replace(params=state.params | huge), batch)
    assert found.module in ("Net.layer.linear2", "Net.layer.dropout2", "Net.layer.norm2") and not found.source
