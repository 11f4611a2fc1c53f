import pytest
import torch
from torch.optim import lr_scheduler

import purefit as pf
from purefit import optim
from tests.helpers import assert_close


def rates(schedule, steps=50):
    """The rates that an optimizer really applies."""
    optimizer, one = optim.sgd(schedule), torch.ones((), dtype=torch.float64)
    state = optimizer.init(one)
    for _ in range(steps):
        update, state = optimizer.update(one, state, one)
        assert optim.hyperparameters(state)["learning_rate"] == -update
        yield -update.item()


def torch_rates(make_scheduler, steps=50):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.1)
    scheduler = make_scheduler(optimizer)
    for _ in range(steps):
        yield scheduler.get_last_lr()[0]
        optimizer.step()
        scheduler.step()


CYCLE = {
    "pct_start": 0.25,
    "anneal_strategy": "linear",
    "div_factor": 5,
    "final_div_factor": 10,
    "three_phase": True,
}
TWINS = {
    "constant": (optim.constant(0.1), lambda sgd: lr_scheduler.ConstantLR(sgd, 1.0)),
    "warmup": (optim.warmup(0.1, 10), lambda sgd: lr_scheduler.LinearLR(sgd, 0.1, total_iters=9)),
    "step": (optim.step_decay(0.1, 7), lambda sgd: lr_scheduler.StepLR(sgd, 7)),
    "milestones": (
        optim.step_decay(0.1, gamma=0.5, milestones=[30, 4, 4]),
        lambda sgd: lr_scheduler.MultiStepLR(sgd, [30, 4, 4], 0.5),
    ),
    "exponential": (optim.exponential(0.1, 0.9), lambda sgd: lr_scheduler.ExponentialLR(sgd, 0.9)),
    "linear": (optim.linear(0.1, 0.02, 30), lambda sgd: lr_scheduler.LinearLR(sgd, 1.0, 0.2, 30)),
    "cosine": (optim.cosine(0.1, 50), lambda sgd: lr_scheduler.CosineAnnealingLR(sgd, 50)),
    "cosine to a floor": (
        optim.cosine(0.1, 49, 0.01),
        lambda sgd: lr_scheduler.CosineAnnealingLR(sgd, 49, 0.01),
    ),
    "restarts": (optim.warm_restarts(0.1, 7), lambda sgd: lr_scheduler.CosineAnnealingWarmRestarts(sgd, 7)),
    "longer restarts": (
        optim.warm_restarts(0.1, 2, 3, 0.01),
        lambda sgd: lr_scheduler.CosineAnnealingWarmRestarts(sgd, 2, 3, 0.01),
    ),
    "one cycle": (optim.one_cycle(0.1, 50), lambda sgd: lr_scheduler.OneCycleLR(sgd, 0.1, 50)),
    "three phases": (
        optim.one_cycle(0.1, 50, **CYCLE),
        lambda sgd: lr_scheduler.OneCycleLR(sgd, 0.1, 50, **CYCLE),
    ),
    "join": (
        optim.join([optim.linear(0.01, 0.1, 5), 0.1, optim.cosine(0.1, 40)], [5, 12]),
        lambda sgd: lr_scheduler.SequentialLR(
            sgd,
            [
                lr_scheduler.LinearLR(sgd, 0.1, 1.0, 5),
                lr_scheduler.ConstantLR(sgd, 1.0),
                lr_scheduler.CosineAnnealingLR(sgd, 40),
            ],
            [5, 12],
        ),
    ),
}


@pytest.mark.parametrize("name", TWINS)
def test_equal_to_torch(name):
    ours, theirs = TWINS[name]
    assert list(rates(ours)) == pytest.approx(list(torch_rates(theirs)), rel=1e-12)


def test_inverse_sqrt_is_the_papers_formula():
    schedule = optim.inverse_sqrt((512 * 4000) ** -0.5, 4000)
    for number in (1, 2, 3999, 4000, 4001, 100_000):
        paper = 512**-0.5 * min(number**-0.5, number * 4000**-1.5)
        assert schedule(torch.tensor(number - 1)).item() == pytest.approx(paper, rel=1e-12)


def test_all_trace_as_one_graph_and_vmap():
    def values(step):
        return [schedule(step) for schedule, _ in TWINS.values()]

    steps, jitted = torch.arange(0, 60, 7), pf.jit(values, backend="eager")
    expected = pf.tree.stack([values(step) for step in steps])
    assert {value.dtype for value in expected} == {torch.float64}
    assert_close(pf.tree.stack([jitted(step) for step in steps]), expected)
    assert_close(torch.func.vmap(values)(steps), expected)


@pytest.mark.parametrize("t_mult", [2, 3, 10])
def test_late_restarts_fall_on_their_step(t_mult):
    starts, schedule = (7 * t_mult ** torch.arange(12)).cumsum(0), optim.warm_restarts(1.0, 7, t_mult)
    assert (schedule(starts) == 1).all()
    assert (schedule(starts - 1) < 0.1).all()


def test_finite_schedules_stay_at_their_end():
    late = torch.tensor(170)
    assert optim.cosine(1.0, 100, 0.25)(late) == 0.25
    assert optim.one_cycle(1.0, 100, div_factor=2, final_div_factor=2)(late) == 0.25


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: optim.step_decay(0.1), "either a step_size or milestones"),
        (lambda: optim.cosine(0.1, 0), "steps"),
        (lambda: optim.warm_restarts(0.1, 5, 1.5), "t_mult"),
        (lambda: optim.one_cycle(0.1, 10, anneal_strategy="cosine"), "anneal_strategy"),
        (lambda: optim.join([0.1, 0.2], []), "one milestone fewer"),
        (lambda: optim.join([0.1, 0.2, 0.3], [5, 2]), "must rise"),
    ],
)
def test_bad_settings_are_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()
