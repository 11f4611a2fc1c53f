import random

import pytest
import torch

import purefit as pf
from purefit.compiler import tape
from tests.fit.classifier import network, points
from tests.helpers import Graphs, assert_close, assert_identical, examples, problem
from tests.module.common import training


def by_hand(step, state, batches):
    rows = []
    for batch in batches:
        state, logs = step(state, pf.tree.copy(batch))
        rows.append(logs)
    return state, pf.tree.stack(rows)


@pytest.fixture
def taped(monkeypatch):
    """The number of steps in each run of a tape."""
    counts, run = [], tape.Tape.run
    monkeypatch.setattr(
        tape.Tape, "run", lambda self, *args: counts.append(len(args[1][0])) or run(self, *args)
    )
    return counts


def test_an_eager_scan_is_the_loop():
    (step, state), batches = problem(), [examples(4, seed) for seed in range(5)]
    assert_identical(pf.scan(step, state, pf.tree.stack(batches)), by_hand(step, state, batches))


@pytest.mark.inductor
@pytest.mark.parametrize("donate", [False, True])
@pytest.mark.parametrize("rows", [4, 600])  # with tiny products, and with a library's
def test_a_jitted_scan_has_the_bits_of_single_calls_and_leaves_earlier_states(taped, donate, rows):
    step, state = training(network(noisy=True, dtype=torch.float32), "cross_entropy", metrics=["accuracy"])
    jitted, batches = pf.jit(step, donate), [points(rows, seed, torch.float32) for seed in range(7)]
    before = pf.tree.copy(state)
    first = pf.scan(jitted, state, pf.tree.stack(batches))
    second = pf.scan(jitted, first[0], pf.tree.stack(batches[:3]))
    assert_identical(state, before)
    assert_identical(first, by_hand(jitted, state, batches))
    assert_identical(second, by_hand(jitted, first[0], batches[:3]))
    assert taped == [7, 3]


@pytest.mark.inductor
def test_a_label_out_of_range_raises_from_inside_a_scan():
    step, state = training(network(dtype=torch.float32), "cross_entropy")
    x, y = pf.tree.stack([points(4, seed, torch.float32) for seed in range(5)])
    y[3, 1] = 3
    with pytest.raises(IndexError, match="out of bounds"):
        pf.scan(pf.jit(step), state, (x, y))


@pytest.mark.inductor
def test_leaves_that_change_places_and_values_that_change_between_scans():
    def shift(state, x):
        return (state[1], state[0] + factor * x.sum()), {"sum": x.sum(), "old": state[0]}

    jitted, state, batches = pf.jit(shift), (torch.zeros(3), torch.ones(3)), torch.arange(12.0).view(4, 3)
    for factor in (1.0, 2.0):  # noqa: B007
        assert_identical(pf.scan(jitted, state, batches), by_hand(shift, state, batches))


@pytest.mark.inductor
def test_a_step_that_draws_in_python_is_not_frozen():
    jitted = pf.jit(lambda state, x: (state + x, random.random()))
    with pytest.warns(pf.EagerWarning, match="global generator"):
        _, draws = pf.scan(jitted, torch.zeros(()), torch.ones(5))
    assert len(set(draws.tolist())) == 5


def test_under_jit_the_step_is_compiled_once_for_any_length():
    step, state = problem()
    jitted = pf.jit(lambda state, batches: pf.scan(step, state, batches), backend=(graphs := Graphs()))
    for count in (2, 9):
        batches = [examples(4, seed) for seed in range(count)]
        assert_close(jitted(state, pf.tree.stack(batches)), by_hand(step, state, batches))
    assert len(graphs) == 1


def test_a_loss_may_scan_and_is_differentiated_through_it():
    def loss_fn(w, buffers, xs, key):
        return pf.Loss(pf.scan(lambda h, x: ((w * h + x).tanh(), None), w * 0, xs)[0], 1)

    w, xs = torch.tensor(0.5, dtype=torch.float64, requires_grad=True), examples(4)[1]
    [expected] = torch.autograd.grad(loss_fn(w, {}, xs, None).total, w)
    assert_close(pf.jit(pf.gradient(loss_fn), backend="eager")(w.detach(), {}, xs, None)[0], expected)


@pytest.mark.parametrize("batches", [(torch.ones(2), torch.ones(3)), torch.ones(0), torch.ones(())])
def test_batches_that_are_not_stacked_are_refused(batches):
    with pytest.raises(pf.DataError, match="first axis"):
        pf.scan(lambda state, batch: (state, {}), 0, batches)


@pytest.mark.inductor
def test_a_state_whose_buffers_change_places_has_the_loops_bits_after_any_number_of_steps():
    def step(state, x):
        weight = state["weight"] - 0.01 * x.T @ (x @ state["weight"]).tanh()
        return {"weight": weight, "twin": weight, "last": x.sum(0)}, {"size": weight.norm()}

    jitted, batches = pf.jit(step), torch.randn(5, 8, 128)
    first = {"weight": torch.randn(128, 128), "twin": torch.zeros(128, 128), "last": torch.zeros(128)}
    for count in (1, 2, 5, 4):
        state, logs = first, []
        for x in batches[:count]:
            state, row = jitted({name: leaf.clone() for name, leaf in state.items()}, x.clone())
            logs.append(row)
        assert_identical(pf.scan(jitted, first, batches[:count]), (state, pf.tree.stack(logs)))
