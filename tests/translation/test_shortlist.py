import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import purefit as pf
from purefit.translation import ModelConfig, packing, shortlist
from purefit.translation import model as transformer
from purefit.translation.packing import PAD
from tests.helpers import assert_close

TABLE = pf.random.normal(pf.random.key(0), (60, 4), dtype=torch.float64)


@given(st.lists(st.integers(0, 59), min_size=1, max_size=70), st.integers(1, 70), st.integers(0, 99))
def test_every_label_keeps_its_logit_and_the_list_stands_for_the_whole_vocabulary(labels, size, seed):
    labels, x = torch.tensor(labels), torch.ones(4, dtype=torch.float64)
    found = shortlist.draw(pf.random.key(seed), TABLE, labels, size)
    assert_close(found.logits(x)[found.labels], TABLE[labels] @ x)
    assert torch.equal(found.labels == PAD, labels == PAD)
    assert len(found.vectors.unique(dim=0)) == min(max(size, len(labels) + 2), 60)
    assert found.logits(0 * x).exp().sum().item() == pytest.approx(60)


def test_the_softmaxs_denominator_is_right_on_average():
    labels, x = torch.tensor([7, 7, 30]), torch.full((4,), 0.5, dtype=torch.float64)
    keys = pf.random.split(pf.random.key(1), 1000)
    sums = torch.stack([shortlist.draw(key, TABLE, labels, 20).logits(x).exp().sum() for key in keys])
    error = sums.std() / len(sums) ** 0.5
    assert 0 < error < 0.02 * sums.mean()
    assert abs(sums.mean() - (TABLE @ x).exp().sum()) < 3 * error


@pytest.mark.parametrize("r_drop", [0.0, 5.0])
def test_the_sampled_loss_is_near_the_whole_one_and_traces(r_drop):
    config, key = ModelConfig(200, 16, 2, 16, 1, 1), pf.random.key(2)
    params, batch = transformer.init(key, config), packing.make_batch([[([5, 6], [7, 190])], [([9], [80])]])
    whole, sampled = (
        pf.gradient(transformer.make_loss(config, r_drop=r_drop, softmax_samples=size))
        for size in (None, 100)
    )
    grads, loss = sampled(params, {}, batch, key)
    assert loss.weight == 5
    assert loss.value.item() == pytest.approx(whole(params, {}, batch, key)[1].value.item(), abs=0.1)
    assert 100 <= grads["embedding"].any(1).sum() <= 105  # the list, and the inputs
    assert_close(pf.jit(sampled, backend="eager")(params, {}, batch, key), (grads, loss), 1e-5)
