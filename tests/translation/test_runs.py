"""A run folder of format 1, which release 0.1.0 wrote with `FLAGS` and `--steps 30`. Never rewrite it."""

import shutil
from pathlib import Path

import pytest

import purefit as pf
from purefit import cli, translation
from purefit.translation import packing, training
from purefit.translation.corpus import cache
from tests.helpers import assert_identical

FIXTURE = Path(__file__).parents[1] / "fixtures" / "translation-v1"
FLAGS = "--vocabulary 285 --width 4 --heads 2 --feed-forward 4 --encoder-layers 1 --decoder-layers 1"
FLAGS += " --max-length 8 --batch-tokens 16 --warmup-steps 20 --learning-rate 0.05 --dropout 0.01"
FLAGS += " --no-compile --precision fp32 --keep 1"


def test_a_format_1_run_translates_as_it_did():
    found = translation.load(FIXTURE / "run").stream(["red dog", "cat runs"], n_best=2)
    texts, scores = zip(*(one for line in found for one in line), strict=True)
    assert texts == ("Hund", "rot", "Katze", "rot")
    assert scores == pytest.approx([-1.843081, -2.436284, -2.049196, -2.522930], abs=1e-4)


@pytest.mark.parametrize("cached", [True, False], ids=["with its cache", "without"])
def test_a_format_1_run_goes_on_from_its_state_and_its_place_in_the_data(tmp_path, monkeypatch, cached):
    folder, pairs = shutil.copytree(FIXTURE / "run", tmp_path / "run"), str(FIXTURE / "pairs.tsv")
    if cached:
        monkeypatch.delattr(cache, "_write")
        monkeypatch.delattr(packing, "pack")
    else:
        shutil.rmtree(folder / "cache")
    taken, make_step = [], training.make_step

    def noting(config):
        return lambda state, batch: taken.append(batch) or make_step(config)(state, batch)

    monkeypatch.setattr(training, "make_step", noting)
    files = ["--run-dir", str(folder), "--train", pairs, "--valid", pairs]
    assert cli.main(["train", *files, *FLAGS.split(), "--steps", "34"]) == 0
    rows = pf.read_history(folder)[30:]
    assert [row["weight"] for row in rows] == [9, 7, 10, 6]

    # The same four updates by hand, from the fixture's state, on the batches that 0.1.0 would have taken.
    config = translation.load(FIXTURE / "run").config
    state = pf.checkpoint.restore(FIXTURE / "run", training.first_state(config))
    for row, batch in zip(rows, taken, strict=True):
        state, logs = make_step(config)(state, batch)
        assert row["loss"] == float(logs["loss"])
    assert_identical(pf.checkpoint.restore(folder, state), state)
    assert int(state.step) == 34
