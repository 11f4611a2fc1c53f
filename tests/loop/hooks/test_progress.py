import io
import itertools
import types

import pytest
import torch
from rich.console import Console

import purefit as pf


@pytest.mark.parametrize("terminal", [False, True])
def test_it_shows_loss_speed_and_time_left(monkeypatch, terminal):
    clock = types.SimpleNamespace(now=0.0)
    monkeypatch.setattr(
        "purefit.loop.hooks.progress.time", types.SimpleNamespace(monotonic=lambda: clock.now)
    )
    console = Console(file=io.StringIO(), force_terminal=terminal, width=100)
    with pf.Progress(100, "tokens", console) as progress:
        for step, clock.now in zip(range(41, 45), itertools.count(500.0, 10.0)):
            progress.update(step, {"loss": torch.tensor(2.5), "weight": torch.tensor(3000.0)})
    shown = console.file.getvalue()
    assert "step 44/100  loss 2.500  300 tokens/s  0:09:20 left" in shown
    assert ("\x1b" in shown) == terminal


def test_it_shows_the_median_and_range_of_a_sweep(monkeypatch):
    clock = types.SimpleNamespace(now=0.0)
    monkeypatch.setattr(
        "purefit.loop.hooks.progress.time", types.SimpleNamespace(monotonic=lambda: clock.now)
    )
    console = Console(file=io.StringIO(), force_terminal=False, width=100)
    losses = torch.tensor([[torch.nan] * 4, [1, 2, 90, 1], [5, 6, 10, torch.inf]])
    with pf.Progress(3, "tokens", console) as progress:
        for step, (loss, weight) in enumerate(zip(losses, [1.0, 30.0, 10.0], strict=True), 1):
            clock.now += 1
            progress.update(step, {"loss": loss, "weight": torch.full((4,), weight)})
    assert console.file.getvalue().splitlines() == [
        "step 1/3  4 of 4 not finite",
        "step 3/3  loss 3 (2 to 70)  1 of 4 not finite  80 tokens/s  0:00:00 left",
    ]
