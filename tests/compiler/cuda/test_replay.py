"""Replaying programs as graphs, on the CPU. tests/test_gpu.py has the same on real ones."""

import dataclasses

import pytest
import torch

import purefit as pf
from purefit.compiler.cuda import replay
from tests.compiler.cuda import cases, stand_in
from tests.compiler.cuda.stand_in import Launches
from tests.helpers import assert_close, examples, fold, problem
from tests.module.common import normal, training

STEPS = 4  # the first compiles, the second captures a graph, and the others replay it


@pytest.fixture(autouse=True)
def _as_gpu(monkeypatch):
    stand_in.as_gpu(monkeypatch, "cpu")


@pytest.mark.parametrize(("donate", "accumulate"), [(False, False), (True, False), (True, True)])
def test_replayed_steps_are_eager_ones(donate, accumulate):
    step, state = problem(accumulate=accumulate)
    batches = [examples(4, seed) for seed in range(STEPS)]
    batches = [[batch, batches[0]] for batch in batches] if accumulate else batches
    jitted = pf.jit(step, donate=donate)
    before_last = fold(jitted, state, batches[:-1])
    with Launches() as launches:
        last, _ = jitted(before_last, batches[-1])
    assert launches.counts["replay"] == (3 if accumulate else 1)
    assert_close(last, fold(step, state, batches))


def test_a_gradient_passes_through_several_calls_of_one_jitted_function():
    def layer(w, x):
        return (x @ w).tanh()

    def gradient(fn):
        w, x = normal(3, 3).requires_grad_(), normal(4, 3).requires_grad_()
        for _ in range(STEPS):
            x = fn(w, x)
        return torch.autograd.grad(x.sum(), w)

    assert_close(gradient(pf.jit(layer)), gradient(layer))


def test_results_in_a_dataclass_outlast_the_next_replay():
    @dataclasses.dataclass
    class Result:
        value: torch.Tensor

    jitted, inputs = pf.jit(lambda x: Result(x * 2 + 1)), [torch.full((3,), float(i)) for i in range(STEPS)]
    results = list(map(jitted, inputs))
    assert [one.value[0].item() for one in results] == [2 * number + 1 for number in range(STEPS)]


def test_inputs_may_move_and_lie_at_any_address_and_be_written_to():
    def halve(x, y):
        return (x.mul_(0.5) @ y).tanh() + y

    memory, jitted, others = normal(4000), pf.jit(halve), [normal(20, 20, seed=seed) for seed in range(3)]
    for number, start in enumerate([0, 0, 0, 1, 1, 512, 7, 1024, 3, 3]):
        x, y = memory[start : start + 400].view(20, 20), others[number // 4]
        expected = halve(written := x.clone(), y)
        assert_close((jitted(x, y), x), (expected, written))


@pytest.mark.parametrize("accumulate", [False, True])
@pytest.mark.parametrize("donate", [False, True])
def test_frozen_weights_are_never_copied(donate, accumulate):
    net, batch = cases.partly_frozen("cpu")
    step, state = training(net, accumulate=accumulate)
    jitted, batch = pf.jit(step, donate=donate), [batch] * 2 if accumulate else batch
    state = fold(jitted, state, [batch] * STEPS)
    with Launches() as launches:
        state, _ = jitted(state, batch)
    assert launches.counts["replay"] and launches.largest_copy < net[0].weight.numel()


def test_a_jitted_gradient_gives_frozen_weights_back_as_they_came():
    """By that, `all_reduce` knows that it need not send them."""
    net, batch = cases.partly_frozen("cpu")
    step, state = training(net)
    jitted = pf.jit(step.grad_fn)
    for _ in range(STEPS):
        _, loss = jitted(state.params, state.buffers, batch, state.key)
        assert loss.buffers["0.weight"] is state.buffers["0.weight"]


def test_an_input_that_stays_is_not_copied_though_others_begin_to_move_one_by_one():
    jitted = pf.jit(lambda large, small: large.sum() + sum(small))
    large, small, earlier = torch.ones(1000), [torch.zeros(()) for _ in range(8)], []
    for index in range(8):
        earlier.append(small[index])  # or its successor could take its address
        small[index] = torch.ones(())
        assert jitted(large, small) == 1001 + index
    with Launches() as launches:
        jitted(large, small)
    assert launches.counts["replay"] == launches.largest_copy == 1


def test_inputs_that_never_stop_beginning_to_move_take_a_bounded_number_of_captures(monkeypatch):
    graphs = []
    monkeypatch.setattr(torch.cuda, "CUDAGraph", lambda: graphs.append(stand_in.Graph()) or graphs[-1])
    jitted, first = pf.jit(lambda terms: sum(terms)), [torch.zeros(()) for _ in range(24)]
    terms = list(first)
    for index in range(24):
        terms[index] = torch.ones(())
        assert jitted(terms) == index + 1
    assert len(graphs) == 16


def test_a_state_that_has_moved_once_is_soon_updated_in_place_again():
    jitted = pf.jit(lambda state, x: (state + x, None), donate=True)
    tried = fold(jitted, torch.zeros(1000), torch.ones(STEPS))
    state = fold(jitted, torch.zeros(1000), torch.ones(STEPS))
    with Launches() as early:
        state, _ = jitted(state, torch.ones(()))
    state = fold(jitted, state, torch.ones(40))
    with Launches() as late:
        state, _ = jitted(state, torch.ones(()))
    assert (early.largest_copy, late.largest_copy, late.counts["replay"]) == (1000, 1, 1)
    assert_close((tried, state), (torch.full((1000,), 4.0), torch.full((1000,), 46.0)))


def test_a_program_that_cannot_be_captured_runs_without_a_graph():
    def waits(inputs):
        return [inputs[0] * inputs[0].sum().item()]

    replayed = replay.Replayed(waits, [])
    assert [replayed([torch.full((1,), float(i))])[0].item() for i in range(STEPS)] == [0, 1, 4, 9]
