import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from purefit import optim

SCORES = st.floats(-2, 2) | st.sampled_from([-1.0, 0.0, 1.0, 1.05, math.nan, math.inf, -math.inf])
OPTIONS = {
    "mode": st.sampled_from(["min", "max"]),
    "factor": st.sampled_from([0.1, 0.5]),
    "patience": st.integers(0, 3),
    "threshold": st.sampled_from([0.0, 1e-4, 0.1]),
    "threshold_mode": st.sampled_from(["rel", "abs"]),
    "cooldown": st.integers(0, 3),
}


@settings(max_examples=150)
@given(
    st.lists(SCORES, min_size=8, max_size=30), st.fixed_dictionaries(OPTIONS), st.sampled_from([0.0, 0.03])
)
def test_equal_to_torch(scores, options, floor):
    sgd = torch.optim.SGD([torch.zeros(1)], lr=1.0)
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(sgd, min_lr=floor, eps=0, **options)
    for seen, score in enumerate(scores, 1):
        scheduler.step(score)
        assert optim.reduce_on_plateau(scores[:seen], min_scale=floor, **options) == sgd.param_groups[0]["lr"]


@pytest.mark.parametrize("bad", [{"mode": "low"}, {"threshold_mode": "x"}, {"factor": 1.0}, {"min_scale": 2}])
def test_bad_settings_are_named(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        optim.reduce_on_plateau([], **bad)


def test_every_learning_rate_is_scaled():
    ones = {"a": torch.tensor(1.0), "b": torch.tensor(1.0)}
    parts = optim.by_path({"a": optim.sgd(2.0)}, optim.sgd(optim.constant(4.0)))
    optimizer = optim.chain(optim.clip_by_value(1.0), parts)
    state = optimizer.init(ones)
    scaled = optim.scale_learning_rates(optim.scale_learning_rates(state, 0.5), 0.5)
    assert optimizer.update(ones, scaled, ones)[0] == {"a": -0.5, "b": -1}
    assert optimizer.update(ones, state, ones)[0] == {"a": -2, "b": -4}
