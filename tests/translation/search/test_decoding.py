"""The cached decoder on each network, against the model that is trained."""

import dataclasses
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import purefit as pf
from purefit.translation import packing
from purefit.translation.search import decoding, graphs
from purefit.translation.search.decoding import CachedDecoder
from purefit.translation.search.eager import EagerNetwork
from purefit.translation.search.runtime import RuntimeNetwork
from purefit.translation.search.threads import by_length
from tests.helpers import assert_close
from tests.translation.models import SMALL, full_pass, random_params

SOURCES = [[5, 6, 7, 8, 9], [12], [17, 18, 19], [23, 5] * 9]
# The sentences that go on after each step, and their beams. It is long enough for many compactions.
PLAN = (
    [([0, 1, 2, 3], 3)] * 9 + [([0, 1, 2, 3], 20), ([0, 2, 3], 3), ([2, 1], 1), ([1, 0], 2)] + [([0], 2)] * 9
)
WORDS = slice(packing.EOS + 1, None)


def runtime(params, config=SMALL, *, int8=False):
    return RuntimeNetwork(params, config, int8=int8, threads=1)


def predicted(decoder, tokens):
    return (
        torch.cat([torch.as_tensor(log_probs) for _, log_probs in decoder.step(tokens)]).flatten(0, 1).cpu()
    )


def assert_equal_to_full_passes(network, config, params, tolerance):
    decoder, generator = CachedDecoder([network], SOURCES), np.random.default_rng(0)
    sentences, prefixes = np.arange(4), np.full((4, 1, 1), packing.BOS)
    for going, beams in PLAN:
        rows = zip(sentences, prefixes.tolist(), strict=True)
        expected = full_pass(params, config, [(SOURCES[i], x[1:]) for i, row in rows for x in row])[:, -1]
        assert_close(predicted(decoder, prefixes[:, :, -1])[:, WORDS], expected[:, WORDS], tolerance)
        going, parents = np.array(going), generator.integers(prefixes.shape[1], size=(len(going), beams))
        decoder.select(going, parents)
        tokens, sentences = generator.integers(3, 30, (len(going), beams, 1)), sentences[going]
        prefixes = np.concatenate([prefixes[going[:, None], parents], tokens], -1)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("norm", ["post", "pre"])
def test_the_cache_gives_the_result_of_a_full_pass_through_any_reordering(norm, device):
    config = dataclasses.replace(SMALL, norm=norm)
    params = random_params(config, torch.float64)
    assert_equal_to_full_passes(
        EagerNetwork(pf.tree.to_device(params, device), config), config, params, 1e-10
    )


@pytest.mark.parametrize(("norm", "activation"), [("post", "gelu"), ("pre", "relu")])
def test_onnx_runtime_gives_the_same_in_parts(norm, activation, monkeypatch):
    monkeypatch.setattr(decoding, "_CPU_ROWS", 7)
    config = dataclasses.replace(SMALL, norm=norm, activation=activation)
    params = random_params(config)
    assert_equal_to_full_passes(runtime(params, config), config, params, 1e-5)


@pytest.mark.parametrize("activation", ["gelu", "relu"])
def test_int8_is_close_and_gives_a_sentence_the_same_beside_any_other(activation, monkeypatch):
    monkeypatch.setattr(graphs, "_LEAST_INT8", 0)
    config = dataclasses.replace(SMALL, activation=activation)
    network = runtime(params := random_params(config), config, int8=True)
    assert_equal_to_full_passes(network, config, params, 0.1)
    together = predicted(CachedDecoder([network], SOURCES), np.full((4, 1), packing.BOS))[:, WORDS]
    alone = [predicted(CachedDecoder([network], [one]), np.full((1, 1), packing.BOS)) for one in SOURCES]
    assert_close(together, torch.cat(alone)[:, WORDS], 1e-5)
    assert (
        together - full_pass(params, config, [(one, []) for one in SOURCES])[:, 0, WORDS]
    ).abs().max() > 1e-3


def test_int8_does_not_saturate_at_the_largest_products_or_divide_by_zero(monkeypatch):
    monkeypatch.setattr(graphs, "_LEAST_INT8", 0)
    table = torch.tensor([[1.0] * 16, [-1.0] * 16, [1.0, -1.0] * 8, [0.0] * 16])
    states = torch.cat([table, table * 1000])
    found = torch.from_numpy(runtime({"embedding": table}, int8=True).log_probs(states.numpy()))
    torch.testing.assert_close(found, (states @ table.T).log_softmax(-1), rtol=1e-5, atol=1e-5)


def test_int8_gives_a_relus_zeros_for_a_row_with_nothing_above_zero(monkeypatch):
    monkeypatch.setattr(graphs, "_LEAST_INT8", 0)
    params = random_params(config := dataclasses.replace(SMALL, activation="relu"))
    for layer in params["decoder"]["layers"]:
        layer["feed_forward"]["expand"]["bias"] -= 100
    assert_equal_to_full_passes(runtime(params, config, int8=True), config, params, 0.1)


@given(st.lists(st.integers(1, 60), max_size=200), st.integers(1, 2000), st.integers(1, 4))
def test_batches_hold_each_sentence_once_and_keep_to_the_budget(lengths, budget, workers):
    batches = list(by_length([[5] * length for length in lengths], budget, workers))
    assert sorted(index for batch in batches for index in batch) == list(range(len(lengths)))
    for batch in batches:
        assert len(batch) == 1 or len(batch) * max(lengths[index] + 1 for index in batch) <= budget


def test_the_cache_keeps_only_what_a_beam_can_see():
    decoder = CachedDecoder([runtime(random_params(SMALL))], SOURCES[:1])
    for _ in range(40):
        decoder.select(np.array([0]), np.zeros((1, 8), int))
        decoder.step(np.full((1, 8), 5))
    assert decoder.slots <= 64


def test_onnx_runtime_is_told_to_report_nothing_before_it_is_imported():
    script = """
import os, sys

class Watcher:
    def find_spec(self, name, *_):
        if name == "onnxruntime":  # it ends here, so that a failure sends nothing either
            print(os.environ.get("ORT_DISABLE_TELEMETRY"), flush=True)
            os._exit(0)

sys.meta_path.insert(0, Watcher())
from tests.translation.models import small_translator

small_translator().translate(["a"])
"""
    environment = {name: value for name, value in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"}
    assert subprocess.check_output([sys.executable, "-c", script], env=environment, text=True) == "1\n"
