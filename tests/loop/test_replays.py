"""A diverged run's error names the operation, however the run took its steps."""

import math
import weakref

import pytest
import torch
from torch import nn

import purefit as pf
from tests.debugging.test_find_nonfinite import HARMLESS, SIGN_DESCENT, Apply, network, problem

pytestmark = pytest.mark.filterwarnings("ignore:the update of step")


class Fragile(nn.Module):
    """The gradient of its square root is infinite for an input of zero."""

    def __init__(self, width=4):
        super().__init__()
        self.scale, self.mask = nn.Parameter(torch.ones(4)), Apply(HARMLESS["masked_fill"])
        self.root, self.spare = Apply(torch.sqrt), nn.Parameter(torch.zeros(width))

    def forward(self, x):
        return (self.mask(x) + self.root((x * self.scale).abs())).sum(1)


def spoilt_from(step, steps=60):
    x = 1 + pf.random.uniform(pf.random.key(0), (2 * steps, 4))
    x[2 * (step - 1) :, 1] = 0
    return x, x.sum(1)


@pytest.fixture
def quickly_compiled(monkeypatch):
    options = pf.fit.__globals__["PlannedStep"].__init__.__globals__
    plain = options["Options"]
    monkeypatch.setitem(options, "Options", lambda **named: plain(**named, backend="aot_eager"))


@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.parametrize("way", ["scanned", "single", "in place", "in place with a hook", "accumulated"])
@pytest.mark.usefixtures("quickly_compiled")
def test_fit(way, compile):
    options = {"hooks": [lambda event: None]} if way in ("single", "in place with a hook") else {}
    options |= {"batch_size": 1, "micro_batches": 2} if way == "accumulated" else {"batch_size": 2}
    net = Fragile(2**21 if "in place" in way else 4)
    with pytest.raises(
        pf.DivergedError, match=r"In step 12, sqrt in the backward pass of Fragile.root"
    ) as caught:
        pf.fit(net, "sgd", "mse", spoilt_from(12), epochs=1, shuffle=False, compile=compile, progress=False,
               max_nonfinite=3, **options)  # fmt: skip
    assert caught.value.culprit.module == "Fragile.root" and not isinstance(caught.value, pf.DataError)


@pytest.mark.parametrize("donate", [False, True])
def test_the_step_is_run_again_with_its_own_key(donate):
    def loss_fn(params, buffers, batch, key):
        unlucky = pf.random.uniform(key) < 0.05
        return pf.Loss((params + 1 - 9 * unlucky).log().square(), 1)

    step = pf.make_train_step(pf.gradient(loss_fn), optimizer := pf.optim.sgd(0.01))
    state = first = pf.init_state(torch.ones(()), optimizer)
    while not (result := step(state, None))[1]["nonfinite"]:
        state = result[0]
    jitted = pf.jit(step, donate=donate, backend="aot_eager")
    with pytest.raises(pf.DivergedError, match=rf"In step {state.step + 1}, log in the forward pass"):
        list(pf.train(jitted, first, [torch.ones(1)], 500, max_nonfinite=1))


@pytest.mark.parametrize("width", [4, 2**21])
def test_an_update_that_spoils_the_weights_is_named_and_not_the_step_after_it(width):
    net = nn.Sequential(nn.Linear(4, 4), Apply(lambda x: x * torch.tensor([0, 1, 1, 1])), nn.Linear(4, 1))
    net.spare = nn.Parameter(torch.zeros(width))
    with pytest.raises(pf.DivergedError, match="div in the update") as caught:
        pf.fit(
            net, SIGN_DESCENT, "mse", spoilt_from(99), epochs=1, batch_size=2, progress=False, max_nonfinite=2
        )
    assert ("In step 1, div" if width == 4 else "was given NaN in state.params.0.") in str(caught.value)


def test_an_overflow_in_a_stock_optimizer():
    x, y = spoilt_from(99)
    with pytest.raises(pf.DivergedError, match=r"In step 1, \w+ in the update.* made -?inf") as caught:
        pf.fit(network(), pf.optim.sgd(3e38), "mse", (x * 99, y), epochs=1, batch_size=2, progress=False)
    assert caught.value.culprit.leaf.startswith("state.params")


def test_a_run_that_ends_on_a_good_step_names_an_earlier_one():
    step, state, _ = problem(Fragile())
    good, bad = spoilt_from(9, 1), spoilt_from(1, 1)
    with pytest.raises(pf.DivergedError, match=r"3 of 7 updates.*In step 6, sqrt"):
        list(pf.train(step, state, [good, bad] * 3 + [good]))


def test_a_mask_or_an_unused_nan_in_the_batch_is_not_blamed():
    def loss_fn(params, buffers, batch, key):
        return pf.Loss(((params + batch["mask"]).softmax(0) * (params - params).sqrt()).sum(), 1)

    step = pf.make_train_step(pf.gradient(loss_fn), optimizer := pf.optim.sgd(0.1))
    mask = {"mask": torch.tensor([0, -math.inf])}
    for batch in (mask | {"unused": torch.tensor(math.nan)}, mask):
        with pytest.warns(UserWarning) as said, pytest.raises(pf.DivergedError, match="sqrt") as caught:
            list(pf.train(step, pf.init_state(torch.ones(2), optimizer), [batch], 30))
        assert "batch[" not in str(caught.value) and not isinstance(caught.value, pf.DataError)
        assert "mask" not in str(said[0].message)


def test_a_run_that_goes_on_takes_no_step_twice_and_keeps_no_large_state():
    step, state, _ = problem(Fragile(2**21), pf.optim.sgd(0.01))
    given = []

    def counted(state, batch):
        assert all(old() is None for old in given[1:-1])
        given.append(weakref.ref(state.key))
        return step(state, batch)

    with pytest.warns(UserWarning, match="skipped"):
        for _ in pf.train(
            counted, state, [spoilt_from(9, 1)] * 3 + [spoilt_from(1, 1)] + [spoilt_from(9, 1)] * 3
        ):
            pass
    assert len(given) == 7


def test_a_replay_that_fails_does_not_hide_the_divergence():
    step, state, batch = problem(network(torch.log))
    batches = iter([batch])
    with pytest.raises(pf.DivergedError, match=r"1 steps in a row.*could not be run again.*StopIteration"):
        list(pf.train(lambda state, _: step(state, next(batches)), state, [batch], max_nonfinite=1))
