"""The four commands, on a toy language pair that a tiny model learns in seconds."""

import io
import json
import random
import shutil
import subprocess
import sys
import time
import types

import pytest

import purefit as pf
from purefit import cli, translation
from tests.helpers import assert_identical

WORDS = {"dog": "Hund", "cat": "Katze", "runs": "läuft", "red": "rot", "big": "groß", "here": "hier"}
TINY = "--vocabulary 300 --width 32 --heads 2 --feed-forward 64 --encoder-layers 1 --decoder-layers 1"
TINY += " --max-length 16 --batch-tokens 256 --warmup-steps 40 --learning-rate 0.02 --dropout 0.05"


@pytest.fixture(scope="module")
def texts(tmp_path_factory):
    folder, generator = tmp_path_factory.mktemp("texts"), random.Random(0)
    for name, count in (("train", 600), ("test", 40)):
        sentences = [generator.sample(list(WORDS), generator.randint(1, 5)) for _ in range(count)]
        sentences += [[], ["dog"] * 40] if name == "train" else []
        for language, words in (("en", str), ("de", WORDS.get)):
            lines = [" ".join(map(words, sentence)) + "." * bool(sentence) for sentence in sentences]
            (folder / f"{name}.{language}").write_text("\n".join(lines) + "\n", encoding="utf-8")
    return folder


def train_arguments(texts, run_dir, flags):
    files = ["--train", str(texts / "train.en"), str(texts / "train.de"), "--run-dir", str(run_dir)]
    return ["train", "--preset", "multi30k-quick", *files, *TINY.split(), *flags.split()]


TRAINED = "--steps 400 --no-compile --precision fp32"


@pytest.fixture(scope="module")
def run_dir(texts, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    assert cli.main(train_arguments(texts, folder, TRAINED)) == 0
    return folder


@pytest.fixture
def translate(run_dir, monkeypatch, capsys):
    def translate(text, *flags):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(text.encode())))
        assert cli.main(["translate", str(run_dir), *flags]) == 0
        return capsys.readouterr().out

    return translate


@pytest.mark.parametrize("beam", ["1", "4"])
def test_it_has_learnt_and_keeps_order_and_blank_lines(translate, beam):
    source = "\ufeffbig red dog runs.\r\n\r\ncat.\r\n \r\nhere cat runs."
    assert translate(source, "--beam", beam) == "groß rot Hund läuft.\n\nKatze.\n\nhier Katze läuft.\n"


def test_a_very_long_line_is_translated_whole_and_changes_no_other(translate):
    assert translate(f"cat runs.\n{'red dog. ' * 30}\n") == f"Katze läuft.\n{' '.join(['rot Hund.'] * 30)}\n"


def test_odd_text_gives_one_line_each(translate):
    lines = ["</s> <pad>", "猫" * 100, "dog\u2028cat\x85runs\rhere", "dog " * 100]
    assert len(translate("\n".join(lines)).splitlines()) == len(lines)


def test_evaluate_equals_the_sacrebleu_command(run_dir, texts, translate, tmp_path, capsys):
    reference = tmp_path / "reference"
    reference.write_text((texts / "test.de").read_text("utf-8").replace("rot", "Rot"), "utf-8")
    output = translate((texts / "test.en").read_text("utf-8"))
    command = [sys.executable, "-m", "sacrebleu", reference, "--metrics", "bleu", "chrf", "--width", "2"]
    expected = json.loads(subprocess.check_output(command, input=output.encode()))
    assert cli.main(["evaluate", str(run_dir), str(texts / "test.en"), str(reference)]) == 0
    shown = [line.split()[1:] for line in capsys.readouterr().out.splitlines()]
    assert shown == [[f"{score['score']:.2f}", score["signature"]] for score in expected]
    assert 20 < expected[0]["score"] < 100


def test_a_finished_run_reports_its_data_and_scores_again(run_dir, texts, capsys):
    flags = f"{TRAINED} --valid {texts / 'test.en'} {texts / 'test.de'}"
    assert cli.main(train_arguments(texts, run_dir, flags)) == 0
    shown = capsys.readouterr()
    assert "600 pairs, dropped 1 with a blank side, dropped 1 longer than max_length" in shown.err
    assert float(shown.out.removeprefix("validation BLEU").split()[0]) > 90


def test_inspect(run_dir, capsys):
    assert cli.main(["inspect", str(run_dir)]) == 0
    shown = capsys.readouterr().out
    parameters = f"{pf.tree.count(translation.load(run_dir).params):,}"
    for part in ("width = 32", "steps: 400", "logs.loss", "decoder.layers.0.cross_attention", parameters):
        assert part in shown


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--seed 1", "seed was 0 and is now 1"),
        ("--width 64", "width was 32 and is now 64"),
        ("--train {texts}/test.en {texts}/test.de", "corpus.lines was 602 and is now 40"),
        ("--train {texts}/train.en {texts}/test.de", "has 602"),
        ("--valid {texts}/test.en {texts}/absent\x1b", "absent\\x1b: No such file"),
        ("--steps 10", "already at step 400"),
        ("--device tpu", "no device 'tpu'"),
    ],
)
def test_a_mistake_is_one_line_and_costs_nothing(run_dir, texts, capsys, flags, message):
    before = {path: path.read_bytes() for path in run_dir.rglob("*.json")}
    assert cli.main(train_arguments(texts, run_dir, f"{TRAINED} {flags.format(texts=texts)}")) == 1
    assert message in capsys.readouterr().err.splitlines()[-1]
    assert {path: path.read_bytes() for path in run_dir.rglob("*.json")} == before


@pytest.mark.parametrize(
    ("flags", "message"),
    [("--heads 5", "must divide width"), ("--beam 0", "beam must lie"), ("--preset big", "multi30k-quick")],
)
def test_bad_settings_are_refused_before_any_work(texts, tmp_path, capsys, flags, message):
    try:
        status = cli.main(train_arguments(texts, tmp_path / "run", flags))
    except SystemExit as refusal:
        status = refusal.code
    assert status and message in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


def test_folders_that_are_not_the_runs_own_are_refused(run_dir, texts, tmp_path, capsys):
    assert cli.main(["translate", str(tmp_path)]) == cli.main(["inspect", str(tmp_path)]) == 1
    (tmp_path / "tokenizer.json").write_text("the user's own")
    assert cli.main(train_arguments(texts, tmp_path, TRAINED)) == 1
    assert (tmp_path / "tokenizer.json").read_text() == "the user's own"
    shutil.copytree(run_dir, tmp_path / "copy")
    shutil.copy(tmp_path / "tokenizer.json", tmp_path / "copy")
    assert cli.main(["translate", str(tmp_path / "copy")]) == 1
    assert "not the tokenizer that this run was trained with" in capsys.readouterr().err


def test_micro_batches_make_one_update(texts, tmp_path):
    assert cli.main(train_arguments(texts, tmp_path, "--steps 1 --no-compile --micro-batches 3")) == 0
    assert 2 * 256 < pf.checkpoint.read(tmp_path).extras["logs"]["weight"] <= 3 * 256


def test_without_files_it_fetches_multi30k(texts, tmp_path, monkeypatch, capsys):
    splits = {
        name: (texts / f"{file}.en", texts / f"{file}.de") for name, file in (("train",) * 2, ("val", "test"))
    }
    monkeypatch.setattr(cli, "multi30k", types.SimpleNamespace(fetch=lambda: splits))
    assert cli.main(["train", "--run-dir", str(tmp_path), *TINY.split(), "--steps", "1", "--no-compile"]) == 0
    assert "validation chrF" in capsys.readouterr().out


@pytest.mark.inductor
def test_a_compiled_run_that_is_killed_halfway_ends_on_the_same_bits(texts, tmp_path):
    flags = "--steps 600 --save-every 50 --precision bf16"
    assert cli.main(train_arguments(texts, tmp_path / "whole", flags)) == 0
    command = [sys.executable, "-m", "purefit", *train_arguments(texts, tmp_path / "killed", flags)]
    with subprocess.Popen(command) as process:
        while process.poll() is None and max(pf.checkpoint.steps(tmp_path / "killed"), default=0) < 250:
            time.sleep(0.005)
        process.kill()
    assert 250 <= pf.checkpoint.steps(tmp_path / "killed")[-1] < 600
    subprocess.run(command, check=True)
    assert_identical(*(pf.checkpoint.read(tmp_path / name).leaves for name in ("killed", "whole")))
