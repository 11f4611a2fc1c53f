import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from purefit.translation.search import kernels as search
from tests.helpers import assert_close

pytestmark = pytest.mark.inductor
SIZES = st.sampled_from([1, 5, 16, 63, 64, 65, 1001])


@given(st.integers(1, 12), st.integers(1, 5), st.integers(1, 40), st.sampled_from([1, 16, 20]), st.booleans())
def test_attention_is_torchs(sentences, beams, slots, depth, shared):
    torch.manual_seed(0)
    queries = torch.randn(sentences, beams, 2, 3, depth)[:, :, 0]
    memory, out = torch.randn(sentences, slots, 2, 3, depth), torch.empty(queries.shape)
    seen = torch.rand(sentences, 1 if shared else beams, slots)
    mask = torch.where((seen > 0.5) | (seen == seen.amax(-1, keepdim=True)), 0, -torch.inf)
    search.attend(queries, memory, mask, out)
    keys, values = memory.permute(2, 0, 3, 1, 4)
    expected = functional.scaled_dot_product_attention(queries.transpose(1, 2), keys, values, mask[:, None])
    assert_close(out, expected.transpose(1, 2), 1e-5)


@given(SIZES, st.sampled_from([1, 10, 1000]))
def test_log_softmax_is_torchs(size, spread):
    torch.manual_seed(0)
    logits = torch.randn(40, size) * spread - 50
    logits[0, 1:], logits[1, -1] = -torch.inf, torch.nan
    expected = logits.double().log_softmax(-1).float()
    torch.testing.assert_close(search.log_softmax_(logits), expected, rtol=1e-6, atol=1e-6, equal_nan=True)


@given(SIZES, st.integers(1, 4), st.integers(1, 10))
def test_the_likeliest_are_those_of_top_k(size, beams, count):
    torch.manual_seed(0)
    log_probs, scores, count = torch.randn(12, beams, size), torch.randn(12, beams), min(count, beams * size)
    log_probs[0, :, -3:] += 5
    log_probs[1, :, 2:], scores[2, 0] = -torch.inf, -torch.inf
    sums, parents, tokens = search.likeliest(log_probs, scores, count)
    expected = (scores[:, :, None] + log_probs).flatten(1).topk(count)
    real = sums.isfinite()
    assert sums.equal(expected.values) and (parents * size + tokens)[real].equal(expected.indices[real])
    assert 0 <= parents.min() <= parents.max() < beams and 0 <= tokens.min() <= tokens.max() < size


def test_a_nan_hides_no_other_token():
    log_probs = torch.full((1, 1, 256), -9.0)
    log_probs[0, 0, [0, 1, 64, 80, 88]] = torch.tensor([-5, -5, -1, torch.nan, torch.nan])
    assert search.likeliest(log_probs, torch.zeros(1, 1), 2)[0].tolist() == [[-1, -5]]
