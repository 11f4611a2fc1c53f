"""The loop for one sentence, against the same search with Python between its steps."""

import dataclasses
import functools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import purefit as pf
from purefit.translation.packing import BOS, EOS, PAD
from purefit.translation.search import batch
from purefit.translation.search.beams import beam_search
from purefit.translation.search.decoding import CachedDecoder
from purefit.translation.search.eager import EagerNetwork
from purefit.translation.search.runtime import RuntimeNetwork
from tests.translation.models import SMALL, random_params, small_translator


@functools.cache
def networks(vocabulary, norm):
    """In the runtime, and by torch in float64. They like the marks, so most translations end soon."""
    params = random_params(config := dataclasses.replace(SMALL, vocabulary=vocabulary, norm=norm))
    last = params["decoder"] if norm == "pre" else params["decoder"]["layers"][-1]["feed_forward"]
    last["norm"]["bias"] += 4 * params["embedding"][[PAD, BOS, EOS]].sum(0)
    exact = EagerNetwork(pf.tree.cast(params, torch.float64), config)
    return RuntimeNetwork(params, config, int8=False, threads=1), exact


@given(
    st.sampled_from([(5, "pre"), (30, "post"), (131, "pre")]),  # fewer tokens than beams; 1 block; 3 blocks
    st.lists(st.integers(3, 4), min_size=1, max_size=9),
    st.integers(1, 14),
    st.sampled_from([(1, 1), (2, 1), (4, 1), (4, 3), (16, 16)]),
    st.sampled_from([0.0, 0.6, 2.0]),
)
def test_the_loop_finds_what_beam_search_by_torch_does(model, source, limit, sizes, penalty):
    (ours, exact), (beam, n_best) = networks(*model), sizes
    [expected] = beam_search(CachedDecoder([exact], [source]), np.array([limit]), beam, penalty, n_best)
    found = ours.search_alone(source, limit, beam, penalty, n_best)
    assert found == [(tokens, pytest.approx(score, rel=1e-5)) for tokens, score in expected]


def test_a_lone_line_takes_the_loop_unless_its_search_is_large(monkeypatch):
    def stepwise(*_):
        raise NotImplementedError

    monkeypatch.setattr(batch, "CachedDecoder", stepwise)
    small, wide = small_translator(), small_translator(width=260, encoder_layers=1, decoder_layers=1)
    assert small.translate(["a"], beam=1) and small.translate(["a"], beam=16)
    for ours, line, beam in ((small, "a", 17), (small, "a" * 40, 16), (wide, "a", 1)):
        with pytest.raises(NotImplementedError):
            ours.translate([line], beam=beam)
