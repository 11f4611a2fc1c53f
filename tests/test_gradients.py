import pytest
import torch
import torch.utils.checkpoint
from hypothesis import given
from hypothesis import strategies as st

import purefit as pf
from tests.helpers import assert_close, assert_identical, examples, mlp_params, problem, squared_error

KEY = pf.random.key(0)


def cut(batch, sizes):
    return list(zip(*(part.split(sizes) for part in batch), strict=True))


def test_the_gradient_is_autograds_and_an_unused_parameter_gets_zeros():
    params, batch = {**mlp_params(), "unused": torch.ones(2), "absent": None}, examples(7)
    grads, loss = pf.gradient(squared_error)(params, {}, batch, KEY)
    tracked = pf.tree.map(lambda leaf: leaf.clone().requires_grad_(), mlp_params())
    squared_error(tracked, {}, batch, KEY).total.backward()
    assert_close(grads, {**pf.tree.map(lambda leaf: leaf.grad, tracked), "unused": torch.zeros(2)})
    assert loss.weight == 7
    assert not any(leaf.requires_grad for leaf in pf.tree.leaves((grads, loss)))


@given(st.lists(st.integers(0, 9), min_size=1, max_size=5).filter(sum))
def test_any_split_gives_the_update_of_one_batch(sizes):
    def penalised(params, buffers, batch, key):
        return squared_error(params, buffers, batch, key).add(0.1 * params["hidden"]["weight"].square().sum())

    batch = examples(sum(sizes))
    whole_step, state = problem(penalised)
    split_step, _ = problem(penalised, accumulate=True)
    assert_close(split_step(state, cut(batch, sizes)), whole_step(state, batch), 1e-10)


def test_micro_batches_of_one_and_nine_and_a_short_last_window():
    whole_step, whole = problem(squared_error)
    split_step, split = problem(squared_error, accumulate=True)
    for seed, sizes in enumerate([[1, 9], [3, 3, 3, 3], [3]]):
        batch = examples(sum(sizes), seed)
        whole, whole_logs = whole_step(whole, batch)
        split, split_logs = split_step(split, cut(batch, sizes))
        assert_close((split, split_logs), (whole, whole_logs), 1e-10)


def test_a_micro_batch_of_padding_adds_zero_even_if_its_own_gradient_is_nan():
    def masked_mean(params, buffers, batch, key):
        x, mask = batch
        return pf.Loss.mean((params * x * mask).sum() / mask.sum(), mask.sum(), buffers=x[mask > 0].mean())

    real, padding = (torch.tensor([2.0, 4.0]), torch.ones(2)), (torch.ones(2), torch.zeros(2))
    arguments = torch.tensor(1.0), torch.tensor(0.0)
    assert pf.gradient(masked_mean)(*arguments, padding, KEY)[0].isnan()
    grad, loss = pf.accumulate(pf.gradient(masked_mean))(*arguments, [padding, real, padding], KEY)
    assert (grad, loss.total, loss.weight, loss.buffers) == (6, 6, 2, 3)


def test_micro_batches_thread_buffers_and_get_their_own_keys():
    keys = []

    def counting(params, buffers, batch, key):
        keys.append(int(key))
        return pf.Loss(params * buffers["count"], 1, buffers={"count": buffers["count"] + 1})

    nested = pf.accumulate(pf.accumulate(pf.gradient(counting)))
    grad, loss = nested(torch.tensor(0.0), {"count": torch.tensor(1)}, [[0, 0], [0, 0, 0]], KEY)
    assert grad == 1 + 2 + 3 + 4 + 5
    assert_identical(loss.buffers, {"count": torch.tensor(6)})
    assert len(set(keys)) == 5


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (lambda w: w.sum(), r"must return pf\.Loss, not Tensor"),
        (lambda w: pf.Loss(w, 2), r"Loss\.total must be one number, but has shape \[2\]"),
        (lambda w: pf.Loss(w.sum(), w), r"Loss\.weight must be one number"),
    ],
)
def test_a_wrong_result_is_named(result, message):
    with pytest.raises((TypeError, ValueError), match=message):
        pf.gradient(lambda params, buffers, batch, key: result(params))(torch.ones(2), {}, None, KEY)


@pytest.mark.parametrize(("batch", "message"), [(examples(2), "list of micro-batches"), ([], "at least one")])
def test_accumulate_refuses_what_is_not_micro_batches(batch, message):
    with pytest.raises((TypeError, ValueError), match=message):
        pf.accumulate(pf.gradient(squared_error))(mlp_params(), {}, batch, KEY)


def test_a_gradient_through_the_autograd_fallback_is_refused():
    def loss_fn(params, buffers, batch, key):
        return pf.Loss(torch.utils.checkpoint.checkpoint(lambda w: w**4, params, use_reentrant=False), 1)

    grad_fn, key = pf.gradient(loss_fn), pf.random.key(0)
    assert grad_fn(torch.nn.Parameter(torch.ones(())), {}, None, key)[0] == 4
    with pytest.raises(pf.PurefitError, match="none can pass"):
        grad_fn(torch.ones((), requires_grad=True), {}, None, key)
