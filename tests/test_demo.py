"""`make demo` is the first thing that a new user runs."""

import runpy
from pathlib import Path

import pytest


@pytest.mark.inductor
def test_the_demo_learns_and_resumes_to_the_same_weights(capsys):
    with pytest.raises(SystemExit) as ended:
        runpy.run_path(str(Path(__file__).parents[1] / "experiments" / "digits.py"))
    assert ended.value.code == 0
    assert "resumed weights identical: True" in capsys.readouterr().out
