import pytest
import torch

import purefit as pf
from purefit.errors import DonatedError
from tests.helpers import assert_identical, examples, problem


def addresses(state):
    return [leaf.data_ptr() for leaf in pf.tree.leaves(state)]


@pytest.fixture
def increment():
    return pf.jit(lambda state: pf.tree.map(lambda leaf: leaf + 1, state), donate=True, backend="aot_eager")


@pytest.mark.parametrize("accumulate", [False, True])
def test_memory_is_reused_and_the_old_state_raises(accumulate):
    step, first = problem(accumulate=accumulate)
    jitted, before = pf.jit(step, donate=True, backend="aot_eager"), pf.tree.copy(first)
    batch = [examples(4)] if accumulate else examples(4)
    second, logs = jitted(first, batch)
    places, kept_logs = addresses(second), pf.tree.copy(logs)
    third, _ = jitted(second, batch)
    assert addresses(third) == places
    assert_identical((first, logs), (before, kept_logs))
    weight = second.params["hidden"]["weight"]
    for use in (weight.sum, weight.numpy, weight.tolist, lambda: weight + 1, lambda: jitted(second, batch)):
        with pytest.raises(DonatedError, match=r"pf\.tree\.copy"):
            use()


@pytest.mark.parametrize(
    "alias",
    [lambda x: x[:1], torch.Tensor.detach, torch.Tensor.numpy, torch.nn.Parameter, torch.from_dlpack],
    ids=["view", "detached", "array", "parameter", "dlpack"],
)
def test_memory_that_the_caller_can_still_see_keeps_its_values(increment, alias):
    state = increment(torch.zeros(2))
    held = alias(state)
    assert increment(increment(state)).tolist() == [3, 3]
    assert held[0] == 1


def test_one_tensor_at_two_paths(increment):
    shared = increment({"a": torch.zeros(()), "b": torch.zeros(())})["a"]
    assert increment({"a": shared, "b": shared}) == {"a": 2, "b": 2}


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.inductor)])
def test_results_that_are_old_leaves_are_read_before_anything_is_written(backend):
    def rotate(state):
        a, b, c = state
        return (b, a.T, c + 1), {"old": c, "row": a[0]}

    jitted, history = pf.jit(rotate, donate=True, backend=backend), []
    state = expected = tuple(torch.arange(12.0).reshape(3, 2, 2).unbind())
    for _ in range(4):
        (state, logs), (expected, expected_logs) = jitted(state), rotate(expected)
        history.append((logs, expected_logs))
    assert_identical(state, expected)
    assert_identical(*zip(*history, strict=True))


def test_a_call_that_fails_costs_nothing():
    step, state = problem()
    jitted = pf.jit(step, donate=True, backend="aot_eager")
    state, _ = jitted(state, examples(4))
    before = pf.tree.copy(state)
    with pytest.raises(RuntimeError):
        jitted(state, (torch.ones(4, 5), torch.ones(4)))
    assert_identical(state, before)


@pytest.mark.parametrize("change", [lambda x: x.sum(), lambda x: x.double(), lambda x: {"x": x}])
def test_a_state_that_changes_its_form_is_refused(change):
    with pytest.raises(ValueError, match="form of the old"):
        pf.jit(change, donate=True, backend="aot_eager")(torch.ones(2))
