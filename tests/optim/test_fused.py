"""The update in place by torch's fused kernels equals the pure one."""

import dataclasses

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import purefit as pf
from purefit import optim
from purefit._internal import torch_private
from purefit.optim import fused
from purefit.step import descend
from tests.helpers import assert_close, assert_identical, examples, fold, problem

RATE = optim.warmup(optim.cosine(0.1, 6), 2)


def with_last_gradient(grads, state, params):
    return pf.tree.map(torch.add, grads, state["last"]), {"last": grads}


OPTIMIZERS = [
    optim.adam(0.1),
    optim.adam(RATE, (optim.linear(0.9, 0.5, 3), 0.9), weight_decay=0.1),
    optim.adamw(RATE, weight_decay=optim.linear(0.3, 0.1, 3), amsgrad=True),
    optim.sgd(0.1),
    optim.sgd(RATE, weight_decay=0.1),
    optim.sgd(0.1, optim.linear(0.9, 0.0, 2), dampening=0.3, weight_decay=0.1),
    optim.sgd(0.1, 0.9, nesterov=True),
    optim.by_path({"matrix": optim.adamw(RATE), "bias": optim.set_to_zero()}, optim.sgd(0.2, 0.5)),
]
BEFORE = [
    optim.clip_by_global_norm(optim.linear(0.5, 9.0, 3)),
    optim.clip_by_value(0.3),
    optim.negate(),
    optim.add_weight_decay(0.2),
    optim.from_rule(with_last_gradient, lambda params: {"last": pf.tree.map(torch.zeros_like, params)}),
]


def draw(seed, dtype=torch.float64, permuted=False):
    generator = torch.Generator().manual_seed(seed)
    shapes = {"matrix": (5, 7), "bias": (5,), "scalar": (), "kernel": (4, 3, 2, 2), "empty": (0, 2)}
    drawn = {name: torch.randn(shape, generator=generator, dtype=dtype) for name, shape in shapes.items()}
    if permuted:
        drawn["matrix"] = drawn["matrix"].T.contiguous().T
        drawn["kernel"] = drawn["kernel"].contiguous(memory_format=torch.channels_last)
    return drawn


def compare(optimizer, accepted, dtype=torch.float64, permuted=(False, False), writes=False, edit=None):
    params = draw(0, dtype, permuted[0])
    expected = params, optimizer.init(params)
    current = pf.tree.copy(expected)
    update = fused.in_place(optimizer, *current)
    current = edit(current) if edit else current
    tolerance, leaves = 1e-10 if dtype is torch.float64 else 1e-4, pf.tree.leaves(current)
    for seed, accept in enumerate(accepted, 1):
        grads, written = draw(seed, dtype, permuted[1]), draw(-seed, dtype) if writes else None
        rest = optimizer, grads, written, *(torch.tensor(x, dtype=dtype) for x in (0.25, 1.0))
        expected, rate = descend(expected, *rest, torch.tensor(accept))
        new, fused_rate = update(current, *rest, torch.tensor(accept))
        assert list(map(id, pf.tree.leaves(new))) == list(map(id, leaves))
        assert_close((current, fused_rate), (expected, rate), tolerance)
        assert_identical(grads, draw(seed, dtype))
    assert_identical(params, draw(0, dtype))  # `current` began as a lazy copy of them


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_each_ending_equals_the_pure_update(optimizer, dtype, monkeypatch):
    monkeypatch.setattr(fused.applying, "descend", None)
    compare(optimizer, [False, True, True, False, True, True], dtype)


@given(
    st.lists(st.sampled_from(BEFORE), max_size=3),
    st.sampled_from(OPTIMIZERS),
    st.lists(st.booleans(), min_size=2, max_size=4),
    st.tuples(st.booleans(), st.booleans()),
    st.booleans(),
)
def test_any_links_strides_and_writes(before, last, accepted, permuted, writes):
    compare(optim.chain(*before, last), [True, *accepted], permuted=permuted, writes=writes)


def test_a_large_model_takes_several_calls(monkeypatch):
    monkeypatch.setattr(fused, "_MOST_ELEMENTS", 20)
    compare(optim.chain(BEFORE[0], OPTIMIZERS[2]), [True] * 3)


def test_parameters_that_were_replaced_by_others_with_other_strides():
    compare(optim.adam(0.1), [True, False, True], edit=lambda state: (draw(0, permuted=True), state[1]))


def test_torch_counts_the_writes():
    optimizer, params, one = optim.adam(), draw(0), torch.tensor(1.0)
    state = optimizer.init(params)
    fused.in_place(optimizer, params, state)((params, state), optimizer, draw(1), None, one, one, one > 0)
    assert all(map(torch_private.write_count, pf.tree.leaves((params, state[0]["mean"], state[0]["count"]))))


@pytest.mark.parametrize(
    ("optimizer", "leaf"),
    [
        (optim.rmsprop(momentum=0.9), torch.ones(2)),
        (optim.lion(), torch.ones(2)),
        (optim.chain(optim.adam(), optim.moving_average()), torch.ones(2)),
        (optim.by_path({"w": optim.chain(optim.negate(), optim.adam())}), torch.ones(2)),
        (optim.chain(), torch.ones(2)),
        (optim.adam(), torch.ones(2, dtype=torch.bfloat16)),
        (optim.adam(), torch.ones(2, dtype=torch.complex64)),
        (optim.adam(), torch.ones(2, device="meta")),
        (optim.sgd(), torch.ones(4)[::2]),
    ],
)
def test_others_have_no_fused_update(optimizer, leaf):
    assert fused.in_place(optimizer, {"w": leaf}, pf.init_state({"w": leaf}, optimizer).opt_state) is None


def test_a_step_with_it_equals_the_pure_step():
    step, state = problem()
    batches = [examples(8, seed) for seed in range(5)]
    batches[2][0][0] = torch.nan
    quick = dataclasses.replace(step, descend=fused.in_place(step.optimizer, state.params, state.opt_state))
    assert_close(fold(quick, pf.tree.copy(state), batches), fold(step, state, batches), 1e-10)


def test_a_part_without_a_state_is_still_updated():
    plain = pf.optim.Optimizer(
        lambda params: (), lambda grads, state, params, **extra: (pf.tree.map(torch.neg, grads), state)
    )
    optimizer = pf.optim.by_path({"bias": plain}, pf.optim.adam())
    net, batch = torch.nn.Linear(2, 1), (torch.ones(3, 2), torch.ones(3, 1))
    run = pf.fit(net, optimizer, "mse", [batch], epochs=1, progress=False)
    [grad] = torch.autograd.grad(torch.nn.functional.mse_loss(net(batch[0]), batch[1]), net.bias)
    torch.testing.assert_close(run.model.params["bias"], net.bias - grad)


def test_a_large_leaf_is_updated_in_pieces_as_it_would_be_whole(monkeypatch):
    monkeypatch.setattr(fused, "_MOST_ELEMENTS", 8)
    optimizer, keys = pf.optim.adamw(0.1), pf.random.split(pf.random.key(0))
    params, grads = (
        {"w": pf.random.normal(key, (7, 7), dtype=torch.float64), "b": torch.ones(3).double()} for key in keys
    )
    state, one = pf.init_state(params, optimizer), torch.ones((), dtype=torch.float64)
    arguments = optimizer, {**grads, "w": grads["w"].T}, None, one / 2, one, one.bool()
    expected = descend((state.params, state.opt_state), *arguments)
    update = fused.in_place(optimizer, state.params, state.opt_state)
    assert_close(update((state.params, state.opt_state), *arguments), expected)
