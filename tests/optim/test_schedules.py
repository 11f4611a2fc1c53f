import pytest
import torch
from torch.optim import lr_scheduler

from purefit import optim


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


TWINS = {
    "constant": (optim.constant(0.1), lambda sgd: lr_scheduler.ConstantLR(sgd, 1.0)),
    "warmup": (optim.warmup(0.1, 10), lambda sgd: lr_scheduler.LinearLR(sgd, 0.1, total_iters=9)),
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
