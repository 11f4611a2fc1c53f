import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import purefit as pf
from purefit.errors import DataError
from tests.fit.classifier import network, points

NET = network(noisy=True)


def expected_output(x):
    return network(noisy=True).eval()(x).detach()


def test_five_examples_in_batches_of_four_with_the_outlier_last():
    x, y = torch.zeros(5, 1), torch.tensor([0.0, 0, 0, 0, 10])
    assert pf.evaluate(nn.Identity(), "mse", (x, y), ["mae"], batch_size=4) == {"loss": 20, "mae": 2}


@given(st.integers(1, 30), st.integers(1, 12))
def test_any_batch_size_gives_the_values_of_one_batch(count, batch_size):
    x, y = points(count)
    output = expected_output(x)
    expected = {
        "loss": nn.functional.cross_entropy(output, y),
        "accuracy": (output.argmax(1) == y).double().mean(),
    }
    found = pf.evaluate(NET, "cross_entropy", (x, y), ["accuracy"], batch_size=batch_size)
    assert found == pytest.approx({name: value.item() for name, value in expected.items()})
    np.testing.assert_allclose(pf.predict(NET, x.numpy(), batch_size=batch_size), output, atol=1e-12)


def test_a_step_limit_and_one_batch():
    x, y = points(20)
    assert pf.evaluate(NET, "nll", (x, y), batch_size=4, steps=1) == pf.evaluate(NET, "nll", [(x[:4], y[:4])])
    assert pf.predict(NET, x, batch_size=4, steps=2).shape == (8, 3)


@pytest.mark.parametrize(
    "options",
    [{"batch_size": 3, "shuffle": True, "drop_last": True}, {"batch_sampler": [[4, 2], [6, 0, 1], [5, 3]]}],
)
def test_prediction_drops_no_batch_and_keeps_the_inputs_order(options):
    x, y = points(7)
    loader = DataLoader(TensorDataset(x, y), **options)
    np.testing.assert_allclose(pf.predict(NET, loader, has_targets=True), expected_output(x), atol=1e-12)
    batches = list(pf.predictions(NET, loader, has_targets=True))
    assert sorted(torch.cat([batch.indices for batch in batches]).tolist()) == list(range(7))
    assert all(batch.target.equal(y[batch.indices]) and not batch.output.requires_grad for batch in batches)


def test_the_iterator_leaves_grad_mode_alone_and_numbers_a_streams_examples():
    for batch in pf.predictions(NET, iter(points(5)[0].split(3))):
        assert torch.is_grad_enabled() and batch.target is None
    assert batch.indices.tolist() == [3, 4]


class Several(nn.Module):
    def forward(self, a, b, scale=1.0):
        return {"sum": (a + b) * scale, "parts": (a, b[:, 0]), "nothing": None}


def test_several_inputs_and_outputs_are_joined_leaf_by_leaf():
    a, b = np.arange(10, dtype=np.float32).reshape(5, 2), np.ones((5, 2), dtype=np.float32)
    for inputs in ((a, b), {"b": b, "a": a}):
        found = pf.predict(Several(), inputs, batch_size=2)
        np.testing.assert_equal(found, {"sum": a + b, "parts": (a, b[:, 0]), "nothing": None})


def test_where_axes_disagree_the_user_is_asked_for_the_size():
    batches = [(torch.ones(7, size, 2), torch.full((size,), float(size))) for size in (1, 3)]  # time first

    def loss(output, target):
        return target.mean()

    with pytest.raises(DataError, match="count="):
        pf.evaluate(nn.Identity(), loss, batches)
    assert pf.evaluate(nn.Identity(), loss, batches, count=lambda batch: len(batch[1])) == {"loss": 2.5}


def test_pairs_given_to_predict_get_a_hint():
    with pytest.raises(TypeError, match="has_targets=True"):
        pf.predict(NET, TensorDataset(*points(4)))
