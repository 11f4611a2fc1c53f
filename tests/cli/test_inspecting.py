import re
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch

import purefit as pf
from purefit import cli
from purefit.cli import curves
from tests.fit.classifier import fit, points
from tests.helpers import examples, problem

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def inspect(capsys, *arguments):
    capsys.readouterr()
    assert cli.main(["inspect", *map(str, arguments)]) == 0
    return capsys.readouterr().out


def cells(table):
    header, *rows = (re.split(r"\s{2,}", line.strip()) for line in table.strip().splitlines())
    return {row[0]: dict(zip(header[1:], row[1:], strict=True)) for row in rows}


def test_runs_are_compared_by_their_scores_and_the_settings_that_differ(capsys):
    rates = {"slow": 0.001, "usual": 0.01, "fast": 0.1}
    runs = {k: fit(None, pf.optim.adam(x), valid=points(9, 1), epochs=3, run_dir=k) for k, x in rates.items()}
    results, settings = map(cells, inspect(capsys, *runs).split("\n\n"))
    assert settings == {name: {"optimizer.0.learning_rate": str(rate)} for name, rate in rates.items()}
    for name, run in runs.items():
        shown = {column: float(text) for column, text in results[name].items()}
        last = {column: x for column, x in run.history[-1].items() if column != "time"}
        best = {"best_step": int(run.best_state.step), "best_loss": min(x["val_loss"] for x in run.history)}
        assert shown == pytest.approx(last | best, rel=1e-5)
    lines = curves.figure({name: run.history for name, run in runs.items()}).axes[1].lines
    assert [list(x.get_ydata()) for x in lines] == [[x["val_loss"] for x in y.history] for y in runs.values()]


def test_a_fork_shows_its_parent_and_schedules_are_told_apart(capsys):
    fit(None, pf.optim.adam(pf.optim.cosine(0.1, 2)), epochs=2, run_dir="a")
    fit(None, pf.optim.adam(pf.optim.cosine(0.1, 4)), epochs=4, run_dir="b", resume="a")
    settings = cells(inspect(capsys, "a", "b").split("\n\n")[1])
    assert settings.pop("parent.folder") == {"a": "-", "b": str(Path("a").resolve())}
    assert settings.pop("parent.step")["b"] == "2"
    assert [path.endswith("schedule.learning_rate") for path in settings] == [True]


def test_every_kind_of_folder_is_shown_alone_and_with_the_others(capsys):
    (step, first), batches = problem(), pf.data.batches(examples(8), 4)
    list(pf.train(step, first, batches, 3, "train"))
    list(pf.train(pf.sweep.vmap(step), pf.tree.stack([first, first]), batches, 3, "sweep"))
    list(pf.train(lambda x, batch: (x + 1, x), torch.zeros(()), [0], 3, "bare"))
    stored = {"run-v1": "best_step = 3", "run-v2": "val_loss = ", "checkpoint-v2": "step 7"}
    folders = {FIXTURES / name: part for name, part in stored.items()}
    folders |= {
        FIXTURES / "translation-v1" / "run": "best_bleu",
        "train": "grad_norm",
        "sweep": "loss",
        "bare": "logs",
    }
    for folder, part in folders.items():
        assert part in inspect(capsys, folder)
    shown = inspect(capsys, *folders, "--plot", "all.png")
    assert all(str(folder) in shown for folder in folders)
    assert Path("all.png").read_bytes().startswith(b"\x89PNG")


def test_names_stay_text(capsys):
    names = ["_[red]a$\\frac$", "b\x1b[2J<b>"]
    for name in names:
        fit(epochs=1, run_dir=name, valid={"$\\x$[/]": points(4)}, config={"note": name})
    shown = inspect(capsys, *names, "--plot", "runs.svg")
    assert "\x1b" not in shown and shown.count(names[0]) == 3 and "val_$\\x$[/]/loss" in shown
    ElementTree.parse("runs.svg")
    legend = curves.figure({name: pf.read_history(name) for name in names}).legends[0]
    assert [text.get_text() for text in legend.get_texts()] == [names[0], "b\\x1b[2J<b>"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [("a absent", "absent holds no run"), ("a --plot a/run.json", "not the name of a picture"), ("", "")],
)
def test_a_mistake_is_one_line(capsys, arguments, message):
    fit(epochs=1, run_dir="a")
    assert cli.main(["inspect", *arguments.split()]) != 0
    shown = capsys.readouterr()
    [line] = shown.err.splitlines()
    assert message in line and not shown.out
