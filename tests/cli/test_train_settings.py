"""Where `purefit train` takes its settings and corpora from, and the hooks that they ask for."""

import csv
import dataclasses
import shutil
from pathlib import Path

import mlflow
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import purefit as pf
from purefit import cli, translation
from purefit.cli.parsing import parse
from purefit.cli.train_options import Train
from purefit.translation import PRESETS, Corpus, watching
from purefit.translation.corpus import datasets
from purefit.translation.validation import Validation
from tests.helpers import assert_identical

TINY = "--vocabulary 270 --width 8 --heads 2 --feed-forward 8 --encoder-layers 1 --decoder-layers 1"
TINY += " --max-length 16 --batch-tokens 32 --warmup-steps 2 --decay-steps 4 --no-compile --precision fp32"
OLD = Path(__file__).parents[1] / "fixtures" / "translation-v1"
FETCH = datasets.fetch


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """A working directory with two corpora. Nothing is downloaded, and the slow parts are left out."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(datasets, "fetch", lambda *_: pytest.fail("it tried to download"))
    monkeypatch.setattr(watching, "curves", lambda *_: [])
    monkeypatch.setattr(Validation, "_measure", lambda *_: {"bleu": 1.0, "loss": 1.0})
    for name, word in (("a", "dog"), ("b", "cat")):
        Path(f"{name}.tsv").write_text("".join(f"{word} {n}\t{n} a b {word}\n" for n in range(6)))
    return tmp_path


def train(flags, status=0):
    assert cli.main(["train", *flags.split()]) == status


def assert_same_runs(*folders):
    assert_identical(*(pf.checkpoint.read(folder).leaves for folder in folders))


@pytest.mark.parametrize("corpora", ["--train a.tsv", "--corpus 1 a.tsv --corpus 3 b.tsv"])
def test_a_run_goes_on_from_its_folder_alone_to_the_bits_of_a_longer_run(folder, monkeypatch, corpora):
    flags = f"{TINY} {corpora} --seed 3 --optimizer muon --cache-dir shared --save-every 1 --keep 2"
    train(f"{flags} --run-dir whole --steps 7")
    train(f"{flags} --run-dir parts --steps 3")
    monkeypatch.chdir(folder / "whole")
    changed = dataclasses.replace(PRESETS["multi30k-quick"], weight_decay=0.7, beam=1, keep=9)
    monkeypatch.setitem(PRESETS, "multi30k-quick", changed)
    train("--run-dir ../parts --steps 5")
    train("--run-dir ../parts --preset multi30k-quick")  # its steps are saved too, so it is finished
    assert pf.checkpoint.steps("../parts") == [4, 5]
    translation.resume("../parts", steps=7)
    assert_same_runs(".", "../parts")
    assert not (folder / "parts" / "cache").exists()


def test_decoding_settings_may_change_and_become_the_runs_own(capsys):
    train(f"{TINY} --train a.tsv --valid b.tsv --run-dir run --steps 1")
    capsys.readouterr()
    train("--run-dir run --beam 2 --length-penalty 0.3")
    assert "validation BLEU" in capsys.readouterr().out
    config = translation.load("run").config
    assert (config.beam, config.length_penalty) == (2, 0.3)


def test_a_refused_start_saves_nothing_and_overwrite_forgets_all(capsys):
    train(f"{TINY} --corpus 1 a.tsv --corpus 3 b.tsv --run-dir run --steps 2 --seed 5")
    before = Path("run/run.json").read_bytes()
    for flags, message in [
        ("--steps 1", "already at step 2"),
        ("--seed 1", "seed was 5 and is now 1"),
        ("--decay-steps 9", "decay_steps was 4 and is now 9"),
        ("--preset multi30k", "began from the preset multi30k-quick, not multi30k"),
        ("--corpus 1 a.tsv --corpus 2 b.tsv", "share was '3/4' and is now '2/3'"),
        ("--patience 2", "needs a validation corpus"),
        ("--corpus a.tsv", "a weight and then files"),
        ("--corpus 0 a.tsv", "above zero"),
        ("--corpus 1 a.tsv --train b.tsv", "takes the place of --train"),
    ]:
        train(f"--run-dir run --beam 2 {flags}", status=1)
        assert message in capsys.readouterr().err.splitlines()[-1]
        assert Path("run/run.json").read_bytes() == before
    train("--run-dir run --corpus 0.1 a.tsv --corpus 0.3 b.tsv")
    train(f"{TINY} --train a.tsv --run-dir run --steps 1 --overwrite")
    assert translation.read_config("run").seed == 0


def test_files_that_have_moved_are_named_once(capsys):
    train(f"{TINY} --train a.tsv --run-dir run --steps 1")
    Path("a.tsv").rename("moved.tsv")
    train("--run-dir run --steps 2", status=1)
    assert "a.tsv, which is gone" in capsys.readouterr().err
    train("--run-dir run --steps 2 --train moved.tsv")
    train("--run-dir run --steps 3")
    for step in pf.checkpoint.steps("run"):
        shutil.rmtree(f"run/step-{step:08d}")
    train("--run-dir run", status=1)
    assert "never saved a checkpoint" in capsys.readouterr().err


def test_a_downloaded_corpus_is_fetched_again_wherever_the_cache_now_is(monkeypatch):
    monkeypatch.setattr(datasets, "fetch", FETCH)
    for name, flags in (("one.tsv", f"{TINY} --steps 1"), ("other.tsv", "--steps 2")):
        splits = dict.fromkeys(["train", "valid", "test"], Corpus([shutil.copy("a.tsv", name)]))
        monkeypatch.setattr(datasets, "_multi30k", lambda _, splits=splits: splits)
        train(f"--run-dir run {flags}")
        Path(name).unlink()
    assert pf.checkpoint.steps("run") == [1, 2]


def test_an_old_run_keeps_its_recipe_and_length_and_is_asked_for_its_corpus_once(capsys):
    shutil.copytree(OLD / "run", "run")
    config = parse(["train", "--preset", "multi30k-quick", "--run-dir", "run"])[1].config
    assert (config.optimizer, config.decay_steps, config.weight_decay, config.steps) == (
        "adam",
        None,
        0,
        3000,
    )
    train("--run-dir run --steps 31", status=1)
    assert "too old to have recorded its corpus" in capsys.readouterr().err
    with pytest.raises(pf.PurefitError, match="too old"):
        translation.resume("run")
    train(f"--run-dir run --steps 31 --train {OLD}/pairs.tsv --valid {OLD}/pairs.tsv")
    train("--run-dir run --steps 32")
    assert pf.checkpoint.steps("run")[-1] == 32


SETTINGS = """
preset = "multi30k"
run-dir = "../from-file"
steps = 2
seed = 9
batch_tokens = 32
max-length = 16
warmup-steps = 2
decay-steps = "None"
learning-rate = 1
languages = ["x", "y"]
compile = false
precision = "fp32"

[model]
vocabulary = 270
width = 8
heads = 2
feed-forward = 8
encoder-layers = 1
decoder-layers = 1

[[corpus]]
weight = 1
files = ["../a.tsv"]

[[corpus]]
weight = 2.5
files = ["../b.tsv"]
"""


def test_a_toml_file_equals_its_flags_and_a_flag_overrides_it():
    Path("conf").mkdir()
    Path("conf/run.toml").write_text(SETTINGS, "utf-8-sig")
    train("--config conf/run.toml --seed 4")
    flags = (
        f"--preset multi30k {TINY} --decay-steps None --learning-rate 1 --languages x y --steps 2 --seed 4"
    )
    train(f"{flags} --corpus 1 a.tsv --corpus 2.5 b.tsv --run-dir from-flags")
    assert_same_runs("from-file", "from-flags")
    expected = dataclasses.replace(translation.read_config("from-flags"), seed=9)
    assert translation.read_toml("conf/run.toml") == expected
    flags = parse(["train", "--config", "conf/run.toml", "--corpus", "7", "b.tsv"])[1]
    assert flags.corpus == [["7", "b.tsv"]]
    assert parse(["train", "--config", "conf/run.toml", "--train", "b.tsv"])[1].corpus == []


def test_every_flag_but_overwrite_has_a_key():
    flags = {field.name for field in dataclasses.fields(Train)} - {"overwrite", "config", "settings_file"}
    for name in flags:
        Path("run.toml").write_text(f"{name} = 2027-01-01")
        with pytest.raises(pf.PurefitError, match=f"{name} cannot be"):
            translation.read_toml("run.toml")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"stepz = 3", "'stepz', which is no setting; did you mean steps?"),
        (b"steps = 1e3", "steps cannot be 1000.0"),
        (b"steps = true", "steps cannot be true or false"),
        (b"steps = 0", "steps must be at least 1"),
        (b"languages = ['en']", "languages cannot be"),
        (b"train = ['a.tsv', 3]", "train cannot be"),
        (b"preset = 'big'", "preset cannot be 'big'"),
        (b"loggers = ['comet']", "loggers cannot be"),
        (b"[[corpus]]\nfiles = ['a.tsv']", "weight"),
        (b"width = 8\n[model]\nwidth = 16", "sets width twice"),
        (b"steps: 3", "is not TOML"),
        (b"# \xe4", "is not TOML in UTF-8"),
    ],
)
def test_a_mistake_in_the_file_is_one_line_before_any_work(capsys, content, message):
    Path("run.toml").write_bytes(content)
    train("--config run.toml --run-dir run", status=1)
    [line] = capsys.readouterr().err.splitlines()
    assert message in line and not Path("run").exists()


@pytest.mark.parametrize(("watched", "last"), [("bleu", 4), ("loss", 5)])
def test_patience_counts_across_starts_and_the_best_translates(monkeypatch, capsys, watched, last):
    scores = iter({"bleu": b, "loss": x} for b, x in [(1, 9), (5, 8), (4, 7), (5, 7), (3, 8), (9, 1)])
    monkeypatch.setattr(Validation, "_measure", lambda *_: next(scores))
    flags = f"{TINY} --train a.tsv --valid b.tsv --valid-every 1 --patience 2 --stop-on {watched}"
    train(f"{flags} --run-dir run --steps 3")
    train("--run-dir run --steps 9")
    assert f"stopping early: val_{watched} has not improved in 2" in capsys.readouterr().err
    assert pf.checkpoint.steps("run")[-1] == last
    assert_identical(translation.load("run").params, translation.load("run", 4).params)
    train("--run-dir run --steps 20")
    assert "the run has stopped early" in capsys.readouterr().err
    assert pf.checkpoint.steps("run")[-1] == last


def test_loggers_and_hooks_get_each_validation_once_across_starts(folder, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (folder / "mlruns").as_uri())
    flags = f"{TINY} --train a.tsv --valid b.tsv --valid-every 1 --loggers tensorboard csv mlflow"
    train(f"{flags} --run-dir run --steps 2")
    events = []
    translation.resume("run", steps=3, hooks=[events.append])
    assert [x.values["val_bleu"] for x in events if isinstance(x, pf.hooks.EpochEnd)] == [1]
    board = EventAccumulator("run/tensorboard").Reload()
    assert [one.step for one in board.Scalars("val_bleu")] == [1, 2, 3]
    losses = [row["loss"] for row in pf.read_history("run")]
    rows = csv.DictReader(Path("run/history.csv").read_text().splitlines())
    assert [float(row["loss"]) for row in rows] == pytest.approx(losses)
    client = mlflow.MlflowClient()
    [run] = client.search_runs(["0"])
    assert (run.info.run_name, run.data.params["width"]) == ("run", "8")
    assert [one.step for one in client.get_metric_history(run.info.run_id, "val_bleu")] == [1, 2, 3]
