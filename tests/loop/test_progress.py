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
    monkeypatch.setattr("purefit.loop.progress.time", types.SimpleNamespace(monotonic=lambda: clock.now))
    console = Console(file=io.StringIO(), force_terminal=terminal, width=100)
    with pf.Progress(100, "tokens", console) as progress:
        for step, clock.now in zip(range(41, 45), itertools.count(500.0, 10.0)):
            progress.update(step, {"loss": torch.tensor(2.5), "weight": torch.tensor(3000.0)})
    shown = console.file.getvalue()
    assert "step 44/100  loss 2.500  300 tokens/s  0:09:20 left" in shown
    assert ("\x1b" in shown) == terminal
