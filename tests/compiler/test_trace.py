import pytest
import torch

import purefit as pf
from tests.helpers import examples, problem


def test_a_steps_program_holds_its_gradient_and_its_update():
    step, state = problem()
    program = pf.trace(step, state, examples(4))
    assert {"aten.tanh.default", "aten.tanh_backward.default", "aten.sqrt.default"} <= set(program.operations)
    assert "float64[4, 8] = aten.tanh.default(" in str(program)
    assert len(program.graph.find_nodes(op="placeholder")) == len(pf.tree.leaves(state)) + 2


def test_it_shows_the_writes_of_a_donating_function_and_unrolls_accumulation():
    assert "%0 <- %" in str(pf.trace(pf.jit(lambda x: x + 1, donate=True), torch.ones(2)))
    step, state = problem(accumulate=True)
    assert pf.trace(step, state, [examples(4)] * 3).operations.count("aten.tanh.default") == 3


def test_a_function_that_cannot_be_a_program_is_refused_with_its_line():
    with pytest.raises(pf.TransformError, match=r"value of a tensor.*test_trace\.py:\d+"):
        pf.trace(lambda x: x if x.sum() > 0 else -x, torch.ones(2))


def test_steps_and_gradient_functions_can_be_looked_into():
    step, _ = problem(loss_fn := lambda *arguments: None, accumulate=True)
    assert step.grad_fn.grad_fn.loss_fn is loss_fn
    assert step.grad_fn == pf.accumulate(pf.gradient(loss_fn))
