import dataclasses
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import purefit as pf
from purefit.compiler.cpu import products
from purefit.translation import PRESETS, ModelConfig, Tokenizer, Translator, packing, translator
from purefit.translation import model as transformer
from purefit.translation.search import decoding
from purefit.translation.search import kernels as search
from purefit.translation.search.threads import by_length
from tests.helpers import assert_close

SMALL = ModelConfig(vocabulary=30, width=16, heads=4, feed_forward=24, encoder_layers=2, decoder_layers=2)
SOURCES = [[5, 6, 7, 8, 9], [12], [17, 18, 19], [23, 5] * 9]
# The sentences that go on after each step, and their beams. It is long enough for many compactions.
PLAN = (
    [([0, 1, 2, 3], 3)] * 9 + [([0, 1, 2, 3], 20), ([0, 2, 3], 3), ([2, 1], 1), ([1, 0], 2)] + [([0], 2)] * 9
)


def random_params(config, dtype):
    keys = iter(pf.random.split(pf.random.key(1), 99))
    params = transformer.init(pf.random.key(0), config)  # with noise, so that no bias is zero
    return pf.tree.cast(pf.tree.map(lambda x: x + pf.random.normal(next(keys), x.shape) / 10, params), dtype)


def small_translator(dtype):
    tokenizer = Tokenizer.train(["a dog"], 259)
    model = dataclasses.replace(SMALL, vocabulary=len(tokenizer))
    config = dataclasses.replace(PRESETS["multi30k-quick"], model=model)
    return Translator(random_params(model, dtype), config, tokenizer)


def assert_equal_to_full_passes(config, params, tolerance, device="cpu"):
    placed = pf.tree.to_device(params, device)
    source = pf.tree.to_device(packing.source_rows([[one] for one in SOURCES]), device)
    cache = decoding.start(placed, config, source)
    sentences, prefixes = torch.arange(4), torch.full((4, 1, 1), packing.BOS)
    generator = torch.Generator().manual_seed(0)
    for going, beams in PLAN:
        states, cache = decoding.step(placed, config, cache, prefixes[:, :, -1].to(device))
        pairs = [
            (SOURCES[i], x[1:]) for i, row in zip(sentences, prefixes.tolist(), strict=True) for x in row
        ]
        batch = packing.make_batch([[pair] for pair in pairs])
        expected = transformer.apply(params, config, batch.source, batch.target)[:, -1].log_softmax(-1)
        assert_close(decoding.log_probs(placed, states).flatten(0, 1).cpu(), expected, tolerance)
        going = torch.tensor(going)
        parents = torch.randint(prefixes.shape[1], (len(going), beams), generator=generator)
        cache, sentences = decoding.select(cache, going.to(device), parents.to(device)), sentences[going]
        tokens = torch.randint(3, 30, (len(going), beams, 1), generator=generator)
        prefixes = torch.cat([prefixes[going[:, None], parents], tokens], -1)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("norm", ["post", "pre"])
def test_the_cache_gives_the_result_of_a_full_pass_through_any_reordering(norm, device):
    config = dataclasses.replace(SMALL, norm=norm)
    assert_equal_to_full_passes(config, random_params(config, torch.float64), 1e-10, device)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize("activation", ["gelu", "relu"])
def test_onednn_gives_the_same(activation, monkeypatch):
    monkeypatch.setattr(products, "_LEAST_WORK", 0)
    monkeypatch.setattr(products, "ONEDNN_IS_FASTER", True)
    config = dataclasses.replace(SMALL, activation=activation)
    assert_equal_to_full_passes(config, random_params(config, torch.float32), 1e-5)


@pytest.mark.parametrize("native", [True, False])
def test_a_large_job_gives_what_its_lines_give_alone_with_or_without_kernels(native, monkeypatch):
    ours, lines = small_translator(torch.float32), ["a dog", "a", "dog a g", "gg o", "d"] * 3
    with mock.patch.object(search, "takes", lambda *operands: False):
        expected = [next(ours.stream([line], beam=3))[0] for line in lines[:5]] * 3
    monkeypatch.setattr(translator, "_MANY_TOKENS", 0)
    monkeypatch.setattr(products, "_LEAST_WORK", 0)
    if not native:
        monkeypatch.setattr(search, "takes", lambda *operands: False)
    found = [best for [best] in ours.stream(lines, beam=3)]
    assert found == [(text, pytest.approx(score, rel=1e-5)) for text, score in expected]


@given(st.lists(st.integers(1, 60), max_size=200), st.integers(1, 2000), st.integers(1, 4))
def test_batches_hold_each_sentence_once_and_keep_to_the_budget(lengths, budget, workers):
    batches = list(by_length([[5] * length for length in lengths], budget, workers))
    assert sorted(index for batch in batches for index in batch) == list(range(len(lengths)))
    for batch in batches:
        assert len(batch) == 1 or len(batch) * max(lengths[index] + 1 for index in batch) <= budget


def test_sampling_keeps_to_one_library_at_any_batch_size(monkeypatch):
    monkeypatch.setattr(products, "_LEAST_WORK", 0)
    monkeypatch.setattr(products, "ONEDNN_IS_FASTER", True)
    monkeypatch.setattr("purefit._internal.torch_private.onednn_linear", lambda: pytest.fail("it switched"))
    assert len(small_translator(torch.float32).translate(["a"] * 9, seed=0)) == 9


def test_the_cache_keeps_only_what_a_beam_can_see():
    params = random_params(SMALL, torch.float32)
    cache = decoding.start(params, SMALL, packing.source_rows([[SOURCES[0]]]))
    for _ in range(40):
        cache = decoding.select(cache, torch.tensor([0]), torch.zeros(1, 8, dtype=torch.int64))
        _, cache = decoding.step(params, SMALL, cache, torch.full((1, 8), 5))
    assert cache.target.mask.shape[-1] <= 64


def test_batches_side_by_side_give_the_same_and_leave_the_threads_as_they_were(monkeypatch):
    ours, lines = small_translator(torch.float64), ["a dog", "a", "", "dog a g"]
    together, threads = ours.translate(lines, beam=2), torch.get_num_threads()
    monkeypatch.setattr(translator, "_BATCH_TOKENS", 1)
    with monkeypatch.context() as patched:
        patched.setattr(torch, "get_num_threads", lambda: 2)
        assert ours.translate(lines, beam=2) == together
    assert torch.get_num_threads() == threads
