import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import purefit as pf
from tests.fit.classifier import fit, network, points
from tests.helpers import assert_close, assert_identical

KEY, PARTS = pf.random.key(0), ["0", "1", "2", "3"]


def parts():
    return nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout()) for _ in PARTS))


@given(st.lists(st.tuples(st.booleans(), st.sampled_from(PARTS)), max_size=6))
def test_any_series_of_freezing_and_unfreezing_equals_one_freeze(moves):
    model = first = pf.normalize_input(pf.from_module(parts()), 1.0, 2.0)
    frozen = set()
    for freezes, part in moves:
        if freezes or part in frozen:
            model = pf.freeze(model, part) if freezes else pf.unfreeze(model, part)
            frozen = frozen | {part} if freezes else frozen - {part}
    expected, x = pf.freeze(first, sorted(frozen)), points(5, dtype=torch.float32)[0]
    assert_identical(
        *((one.params, one.apply(one.params, one.buffers, KEY, x, train=True)) for one in (model, expected))
    )


def test_a_second_stage_equals_an_ordinary_loop():
    net, (x, y) = network(), points(8)
    net[0].requires_grad_(False)
    twin, sgd = copy.deepcopy(net), pf.optim.sgd(0.5)
    head = fit(net, sgd, data=(x, y), epochs=2)
    whole = fit(pf.unfreeze(head.model), sgd, data=(x, y), epochs=2)
    optimizer = torch.optim.SGD(twin.parameters(), 0.5)
    for step in range(4):
        twin[0].requires_grad_(step >= 2)
        optimizer.zero_grad()
        nn.functional.cross_entropy(twin(x), y).backward()
        optimizer.step()
    assert_close(whole.model.params, dict(twin.state_dict()))


def test_nested_trees_get_their_form_back():
    def apply(params, buffers, key, x, train):
        return x * params["layers"][0]["w"] + params["layers"][1]["w"] * params["top"], buffers

    model = pf.Model(
        {"layers": [{"w": torch.tensor(2.0)}, {"w": torch.tensor(3.0)}], "top": torch.ones(())}, {}, apply
    )
    half = pf.unfreeze(pf.normalize_input(pf.freeze(model, "layers"), 0.0, 1.0), "layers.1")
    assert list(half.buffers) == ["layers.0.w"]
    assert half.apply(half.params, half.buffers, KEY, torch.ones(()), train=True)[0] == 5
    assert pf.unfreeze(half).params == model.params and pf.unfreeze(half).buffers == {}


def test_a_pattern_that_picks_nothing_frozen_is_refused():
    with pytest.raises(pf.ConfigError, match=r"nothing that '1' picks is frozen.*0\.0\.bias"):
        pf.unfreeze(pf.freeze(pf.from_module(parts()), "0"), "1")
