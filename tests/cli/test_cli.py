"""The commands, on a toy language pair that a tiny model learns in seconds."""

import io
import itertools
import json
import random
import shutil
import subprocess
import sys
import time

import ctranslate2
import pytest
import sacrebleu
import tokenizers
import torch

import purefit as pf
from purefit import cli, translation
from purefit.cli.options import COMMANDS
from purefit.loop.hook_runner import HookRunner
from purefit.translation import model as transformer
from purefit.translation import packing, scores
from purefit.translation.corpus import datasets
from purefit.translation.validation import Validation
from tests.helpers import assert_close, assert_identical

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
    corpus = [] if "--train" in flags else ["--train", str(texts / "train.en"), str(texts / "train.de")]
    files = [*corpus, "--run-dir", str(run_dir)]
    return [
        "train",
        "--preset",
        "multi30k-quick",
        *files,
        *TINY.split(),
        *flags.format(texts=texts, run_dir=run_dir).split(),
    ]


# With Adam, since Muon has learnt the toy by the first validation, and leaves later ones nothing to gain.
TRAINED = "--optimizer adam --decay-steps None --weight-decay 0 --steps 400 --no-compile --precision fp32"
TRAINED += " --valid-every 100 --valid {texts}/test.en {texts}/test.de"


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
    assert cli.main(train_arguments(texts, run_dir, TRAINED)) == 0
    shown = capsys.readouterr()
    assert "600 pairs, dropped 1 with a blank side, dropped 1 longer than max_length" in shown.err
    assert float(shown.out.removeprefix("validation BLEU").split()[0]) > 90


def test_inspect(run_dir, capsys):
    assert cli.main(["inspect", str(run_dir)]) == 0
    shown = capsys.readouterr().out
    parameters = f"{pf.tree.count(translation.load(run_dir).params):,}"
    for part in (
        "width = 32",
        "300, 400",
        "best_bleu",
        "logs.loss",
        "decoder.layers.0.cross_attention",
        parameters,
    ):
        assert part in shown


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--seed 1", "seed was 0 and is now 1"),
        ("--width 64", "width was 32 and is now 64"),
        ("--train {texts}/test.en {texts}/test.de", "data.pairs was 600 and is now 40"),
        ("--train {texts}/train.en {texts}/test.de", "has 602"),
        ("--valid {texts}/test.en {texts}/absent\x1b", "absent\\x1b: No such file"),
        ("--valid {texts}/train.en {texts}/train.de", "config.valid"),
        ("--tokenizer {texts}/test.en", "is not a tokenizer.json"),
        ("--tokenizer {run_dir}", "is a folder"),
        ("--init-from {run_dir}", "did not start from the model that init_from names"),
        ("--steps 10", "already at step 400"),
        ("--device tpu", "no device 'tpu'"),
    ],
)
def test_a_mistake_is_one_line_and_costs_nothing(run_dir, texts, capsys, flags, message):
    before = {path: path.read_bytes() for path in run_dir.glob("*.json*")}
    assert cli.main(train_arguments(texts, run_dir, f"{TRAINED} {flags}")) == 1
    assert message in capsys.readouterr().err.splitlines()[-1]
    assert {path: path.read_bytes() for path in run_dir.glob("*.json*")} == before


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--heads 5", "error: heads (5) must divide width"),
        ("--beam 0", "beam must lie"),
        ("--preset big", "multi30k-quick"),
        ("--stepz 3", "--stepz, 3. Perhaps you meant: --steps INT; see `purefit train --help`"),
        ("--steps many", "--steps: invalid literal"),
        ("--norm mid", "Expected one of ('post', 'pre')"),
        ("--languages en", "'--languages'. Expected 2 values"),
        ("--save-every 0", "save_every must be above zero"),
        ("--init-from {texts}", "not a folder that `purefit train` made"),
    ],
)
def test_bad_settings_are_refused_in_one_line_before_any_work(texts, tmp_path, capsys, flags, message):
    assert cli.main(train_arguments(texts, tmp_path / "run", flags))
    [line] = capsys.readouterr().err.splitlines()
    assert line.startswith("purefit: error: ") and message in line
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("command", "status", "message"),
    [
        ("", 2, "required: command"),
        ("trian", 2, "choose from"),
        ("train", 2, "--run-dir PATH; see"),
        ("translate", 2, "DIR; see"),
        ("translate {run} extra", 2, "Unrecognized options: extra"),
        ("translate {run} --checkpoint newest", 2, "['newest']; see"),
        ("translate {run} --checkpoint 7", 1, "7"),
        ("translate {run} --average 0", 1, "cannot average 0"),
        ("translate {run} --n-best 0", 1, "n_best must"),
        ("translate {run} --n-best 9", 1, "n_best must lie"),
        ("translate {run} --length-penalty nan", 1, "length_penalty must lie"),
        ("translate {run} --sample 1 --temperature 0", 1, "temperature must be above 0"),
        ("translate {run} --sample 99999999999999999999", 1, "64 bits"),
        ("translate {texts}/test.en", 1, "not a folder"),
        ("evaluate {run}", 1, "two text files"),
        ("evaluate {run} {texts}/test.en {texts}", 1, "Is a directory"),
        ("export {run} {texts}/test.en", 1, "already exists"),
        ("inspect {texts}/test.en", 1, "test.en"),
    ],
)
def test_a_mistake_in_any_command_is_one_line(run_dir, texts, monkeypatch, capsys, command, status, message):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"cat.\n")))
    assert cli.main(command.format(run=run_dir, texts=texts).split()) == status
    shown = capsys.readouterr()
    [line] = shown.err.splitlines()
    assert line.startswith("purefit: error: ") and message in line and not shown.out


@pytest.mark.parametrize(
    "edit", [('"width"', '"wide"'), ('"config"', '"other"'), ('"beam": 5', '"beam": "5"')]
)
def test_an_edited_record_is_one_line(run_dir, tmp_path, capsys, edit):
    shutil.copy(run_dir / "tokenizer.json", tmp_path)
    (tmp_path / "run.json").write_text((run_dir / "run.json").read_text().replace(*edit))
    assert cli.main(["translate", str(tmp_path)]) == 1
    assert "run.json is damaged" in capsys.readouterr().err


def test_lack_of_memory_is_one_line(run_dir, monkeypatch, capsys):
    monkeypatch.setattr(translation, "load", lambda *_, **__: torch.empty(2**60, dtype=torch.uint8))
    assert cli.main(["translate", str(run_dir)]) == 1
    assert "out of memory" in capsys.readouterr().err


@pytest.mark.parametrize(
    "command", ["--help", *(f"{name} --help" for name in COMMANDS), "train --run-dir x --beam 0"]
)
def test_help_and_refused_flags_import_nothing_heavy(command):
    script = (
        "import atexit, sys; from purefit.cli import main;"
        "atexit.register(lambda: print({'torch', 'numpy', 'sacrebleu', 'tokenizers'} & set(sys.modules)));"
        "sys.exit(main())"
    )
    done = subprocess.run([sys.executable, "-c", script, *command.split()], capture_output=True, text=True)
    assert done.stdout.splitlines()[-1] == "set()"
    assert (done.returncode == 0) == ("usage: purefit" in done.stdout) == ("--help" in command)


def test_folders_that_are_not_the_runs_own_are_refused(run_dir, texts, tmp_path, capsys):
    assert cli.main(["translate", str(tmp_path)]) == cli.main(["inspect", str(tmp_path)]) == 1
    (tmp_path / "tokenizer.json").write_text("the user's own")
    assert cli.main(train_arguments(texts, tmp_path, TRAINED)) == 1
    assert (tmp_path / "tokenizer.json").read_text() == "the user's own"
    shutil.copytree(run_dir, tmp_path / "copy")
    shutil.copy(tmp_path / "tokenizer.json", tmp_path / "copy")
    assert cli.main(["translate", str(tmp_path / "copy")]) == 1
    assert "not the tokenizer that this run was trained with" in capsys.readouterr().err


def test_without_files_it_fetches_the_presets_corpus(texts, tmp_path, monkeypatch, capsys):
    corpus = translation.Corpus([texts / "test.en", texts / "test.de"])
    fetched = {("wmt14", ("en", "de")): dict.fromkeys(["train", "valid", "test"], corpus)}
    monkeypatch.setattr(datasets, "fetch", lambda *asked: fetched[asked])
    flags = f"--preset wmt14-base --run-dir {tmp_path} {TINY} --micro-batch-tokens 64 --steps 1 --no-compile"
    assert cli.main(["train", *flags.split()]) == 0
    shown = capsys.readouterr()
    assert "validation chrF" in shown.out and f"{next(iter(corpus))[0]}  ->" in shown.err
    assert pf.read_history(tmp_path)[0]["weight"] > 64


def test_validation_is_recorded_and_drawn_and_picks_the_best(run_dir, texts):
    history = pf.read_history(run_dir)
    rows = [row for row in history if "val_bleu" in row]
    assert len(history) == 400 and [row["step"] for row in rows] == [100, 200, 300, 400]
    sources, references = zip(*translation.Corpus([texts / "test.en", texts / "test.de"]), strict=True)
    last = translation.load(run_dir, "last")
    assert rows[-1]["val_bleu"] == sacrebleu.corpus_bleu(last.translate(sources, beam=1), [references]).score
    batch = packing.make_batch(
        [[pair] for pair in zip(*map(last.tokenizer.encode, (sources, references)), strict=True)]
    )
    logits = transformer.apply(last.params, last.config.model, batch.source, batch.target)
    loss = torch.nn.functional.cross_entropy(logits.mT, batch.labels, ignore_index=packing.PAD)
    assert (rows[-1]["val_loss"], rows[-1]["val_perplexity"]) == pytest.approx(
        (loss.item(), loss.exp().item()), rel=1e-4
    )
    assert rows[0]["val_forced_bleu"] < rows[-1]["val_forced_bleu"] > 90
    assert (run_dir / "curves.png").read_bytes().startswith(b"\x89PNG")


def test_the_best_a_given_or_an_averaged_checkpoint_translates(texts, tmp_path, monkeypatch):
    bleus = iter([0, 5, 0, 9, 0, 1, 0, 2, 0, 3])  # teacher-forced and real, in turn
    monkeypatch.setattr(scores, "bleu", lambda *arguments: next(bleus))
    for steps in (3, 5):
        assert (
            cli.main(train_arguments(texts, tmp_path, f"{TRAINED} --valid-every 1 --keep 2 --steps {steps}"))
            == 0
        )
    assert pf.checkpoint.steps(tmp_path) == [2, 4, 5]
    best, fourth, fifth = (translation.load(tmp_path, step).params for step in (2, 4, 5))
    assert not best["embedding"].equal(fifth["embedding"])
    assert_identical(
        (translation.load(tmp_path).params, translation.load(tmp_path, "last").params), (best, fifth)
    )
    mean = pf.tree.map(lambda a, b: (a + b) / 2, fourth, fifth)
    assert_close(translation.load(tmp_path, average=2).params, mean, 1e-7)
    with pytest.raises(pf.PurefitError, match=r"has the steps \[2, 4, 5\]"):
        translation.load(tmp_path, average=4)


def test_n_best_lists_are_numbered_and_sorted(translate):
    rows = [line.split("\t") for line in translate("red cat.\n\ndog runs.\n", "--n-best", "3").splitlines()]
    assert [row[0] for row in rows] == list("1112333") and rows[0][2] == "rot Katze."
    assert 0 > float(rows[0][1]) > float(rows[1][1]) >= float(rows[2][1])


def test_samples_repeat_by_seed_however_lines_are_batched(run_dir, translate):
    lines, translator = ["red cat.", "big dog runs here."] * 6, translation.load(run_dir)
    sampled = translate("\n".join(lines), "--sample", "1", "--temperature", "2").splitlines()
    assert sampled == translator.translate(lines, seed=1, temperature=2.0, read_ahead=5)
    assert sampled != translator.translate(lines, seed=2, temperature=2.0) and len(set(sampled)) > 2
    assert translator.translate(lines, seed=1, temperature=0.01) == translator.translate(lines, beam=1)


def test_translation_reads_an_endless_stream_only_as_far_as_it_must(run_dir):
    read = itertools.count()
    results = translation.load(run_dir).stream(("cat." for _ in read), beam=1)
    assert [found[0].text for found in itertools.islice(results, 1001)] == ["Katze."] * 1001
    assert next(read) == 2000


def test_another_pair_from_a_table_with_the_users_own_tokenizer(texts, tmp_path, capsys):
    own = tokenizers.Tokenizer(tokenizers.models.WordLevel(unk_token="[UNK]"))
    own.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    own.train(
        [str(texts / "train.en"), str(texts / "train.de")],
        tokenizers.trainers.WordLevelTrainer(special_tokens=["[UNK]"], show_progress=False),
    )
    own.enable_padding(length=9)
    own.save(str(tmp_path / "own.json"))
    pairs = translation.Corpus([texts / "train.en", texts / "train.de"])
    (table := tmp_path / "pairs.jsonl").write_text(
        "\n".join(json.dumps({"x": en, "y": de}) for en, de in pairs)
    )
    flags = f"--train {table} --languages y x --tokenizer {tmp_path / 'own.json'}"
    flags += " --steps 150 --no-compile --precision fp32"
    assert cli.main(train_arguments(texts, tmp_path / "run", flags)) == 0
    assert translation.load(tmp_path / "run").translate(["rot Hund läuft."]) == ["red dog runs."]
    assert cli.main(["evaluate", str(tmp_path / "run"), str(table), "--tokenize", "none", "--beam", "1"]) == 0
    assert "tok:none" in capsys.readouterr().out
    assert cli.main(["export", str(tmp_path / "run"), str(tmp_path / "served")]) == 0
    [result] = ctranslate2.Translator(str(tmp_path / "served")).translate_batch([["rot", "Katze."]])
    assert result.hypotheses == [["red", "cat."]]


def test_runs_share_a_cache_and_one_that_never_saved_starts_again(texts, tmp_path, monkeypatch):
    flags = f"--steps 1 --no-compile --cache-dir {tmp_path / 'shared'}"
    assert cli.main(train_arguments(texts, tmp_path / "first", flags)) == 0
    expected = translation.load(tmp_path / "first").params
    shutil.rmtree(tmp_path / "first" / "step-00000001")
    monkeypatch.delattr(translation.Corpus, "__iter__")
    for name in ("first", "second"):
        assert cli.main(train_arguments(texts, tmp_path / name, flags)) == 0
        assert_identical(translation.load(tmp_path / name).params, expected)


def test_overwrite_starts_afresh_but_not_for_a_refused_corpus(texts, tmp_path, capsys):
    flags = "--steps 2 --no-compile --precision fp32"
    assert cli.main(train_arguments(texts, tmp_path / "fresh", flags + " --seed 1")) == 0
    assert cli.main(train_arguments(texts, tmp_path / "run", flags)) == 0
    first = pf.checkpoint.read(tmp_path / "run").leaves
    assert cli.main(train_arguments(texts, tmp_path / "run", flags + " --seed 1")) == 1
    assert "--overwrite" in capsys.readouterr().err

    unequal = " --seed 1 --overwrite --train {texts}/train.en {texts}/test.de"
    assert cli.main(train_arguments(texts, tmp_path / "run", flags + unequal)) == 1
    assert_identical(pf.checkpoint.read(tmp_path / "run").leaves, first)

    assert cli.main(train_arguments(texts, tmp_path / "run", flags + " --seed 1 --overwrite")) == 0
    assert_identical(*(pf.checkpoint.read(tmp_path / name).leaves for name in ("run", "fresh")))


def test_a_damaged_row_of_the_history_does_not_stop_the_next_validation(run_dir, texts, tmp_path):
    folder = shutil.copytree(run_dir, tmp_path / "run")
    history = bytearray((folder / "history.jsonl").read_bytes())
    history[history.index(b"\n") + 5] = 0xFF
    (folder / "history.jsonl").write_bytes(history)
    with pytest.warns(UserWarning, match="history"):
        assert cli.main(train_arguments(texts, folder, TRAINED + " --steps 402")) == 0
        assert "val_bleu" in pf.read_history(folder)[-1]
    assert pf.checkpoint.steps(folder)[-1] == 402


def test_init_from_takes_another_runs_model_and_tokenizer(run_dir, texts, tmp_path, capsys):
    flags = f"--train {texts}/test.en {texts}/test.de --run-dir {tmp_path} --init-from {run_dir}"
    flags += " --steps 1 --no-compile"
    assert cli.main(["train", *flags.split(), "--width", "64"]) == 1
    assert "has width 32, not 64" in capsys.readouterr().err
    assert cli.main(["train", *flags.split(), "--learning-rate", "0"]) == 0
    assert_identical(translation.load(tmp_path).params, translation.load(run_dir).params)
    assert (tmp_path / "tokenizer.json").read_bytes() == (run_dir / "tokenizer.json").read_bytes()


@pytest.mark.inductor
def test_a_compiled_run_that_is_killed_halfway_ends_on_the_same_bits(texts, tmp_path):
    flags = "--steps 600 --save-every 50 --precision bf16 --optimizer adam"  # Muon is slow in emulated bf16
    assert cli.main(train_arguments(texts, tmp_path / "whole", flags)) == 0
    command = [sys.executable, "-m", "purefit", *train_arguments(texts, tmp_path / "killed", flags)]
    with subprocess.Popen(command) as process:
        while process.poll() is None and max(pf.checkpoint.steps(tmp_path / "killed"), default=0) < 250:
            time.sleep(0.005)
        process.kill()
    assert 250 <= pf.checkpoint.steps(tmp_path / "killed")[-1] < 600
    subprocess.run(command, check=True)
    assert_identical(*(pf.checkpoint.read(tmp_path / name).leaves for name in ("killed", "whole")))


def test_a_spreadsheet_trains_and_scores_like_the_same_text_in_two_files(run_dir, texts, tmp_path, capsys):
    files, sheet = [str(texts / "test.en"), str(texts / "test.de")], tmp_path / "sheet.txt"
    sheet.write_text("".join(f'"{en}"\t"{de}"\r\n' for en, de in translation.Corpus(files)), "utf-16")
    results = []
    for number, corpus in enumerate([files, [str(sheet), "--spreadsheet"]]):
        flags = [*TINY.split(), "--steps", "2", "--no-compile", "--run-dir", str(tmp_path / str(number))]
        assert cli.main(["train", *flags, "--valid", *corpus, "--train", *corpus]) == 0
        assert cli.main(["evaluate", str(run_dir), *corpus]) == 0
        results.append((capsys.readouterr().out, translation.load(tmp_path / str(number)).params))
    assert results[0][0] == results[1][0]
    assert_identical(results[0][1], results[1][1])


def test_a_sheet_goes_with_text_files_and_trains_repeatably(texts, tmp_path, capsys, monkeypatch):
    (sheet := tmp_path / "sheet.tsv").write_text('de\ten\n"Hund."\t"dog."\n')
    (tmp_path / "valid.en").write_text("dog.\n")
    (tmp_path / "valid.de").write_text("Hund.\n")
    modes, make_step = [], translation.training.make_step

    def watched(config):
        step = make_step(config)
        return lambda *args: modes.append(torch.are_deterministic_algorithms_enabled()) or step(*args)

    monkeypatch.setattr(translation.training, "make_step", watched)
    flags = f"{TINY} --steps 1 --no-compile --run-dir {tmp_path}/run --spreadsheet --train {sheet} --valid"
    assert cli.main(f"train {flags} {tmp_path}/valid.en {tmp_path}/valid.de".split()) == 0
    assert "dog. -> Hund." in capsys.readouterr().err
    assert modes == [True]
    assert cli.main(f"train {flags} {shutil.copy(sheet, tmp_path / 'a')} {tmp_path}/a".split()) == 1
    assert "or two sheets" in capsys.readouterr().err

    sheet.write_text("German\tFrench\nHund.\tchien.\n")
    assert cli.main(f"evaluate {tmp_path}/run {sheet}".split()) == 1
    assert cli.main(f"evaluate {tmp_path}/run {sheet} --languages French German".split()) == 0


def test_the_version_does_not_wait_for_torch():
    command = [sys.executable, "-X", "importtime", "-m", "purefit", "--version"]
    shown = subprocess.run(command, capture_output=True, text=True, check=True)
    assert shown.stdout.startswith("purefit 0.")
    assert " torch\n" not in shown.stderr


def marked_up(lines):
    segments = "".join(f'<seg id="{number}"> {line} </seg>\n' for number, line in enumerate(lines, 1))
    return (
        f'<mteval>\n<refset>\n<doc docid="1">\n<title>Pets</title>\n{segments}</doc>\n</refset>\n</mteval>\n'
    )


def as_wmt_xml(sources, *references):
    versions = [("src", "en", sources), *(("ref", "de", lines) for lines in references)]
    body = "".join(
        f'<{tag} lang="{language}"><p>'
        + "".join(f'<seg id="{number}">{line}</seg>' for number, line in enumerate(lines, 1))
        + f"</p></{tag}>"
        for tag, language, lines in versions
    )
    return f'<dataset id="pets"><doc id="1">{body}</doc></dataset>'


@pytest.fixture
def evaluate(run_dir, tmp_path, capsys):
    """Write files from their names and contents, and give the status and what was shown."""

    def evaluate(files, *flags):
        for name, content in files.items():
            (tmp_path / name).write_text(content, "utf-8")
        status = cli.main(["evaluate", str(run_dir), *(str(tmp_path / name) for name in files), *flags])
        return status, *capsys.readouterr()

    return evaluate


SOURCES = ["big red dog runs.", "red cat runs here."]
REFERENCES = [["groß rot Hund rennt.", "rot Katze läuft hier."], ["groß rot Hund läuft da.", "Katze da."]]


def test_every_form_of_a_test_set_gets_the_same_scores(evaluate):
    sides = dict(zip("abc", [SOURCES, *REFERENCES], strict=True))
    expected = evaluate({name: "\n".join(lines) for name, lines in sides.items()})
    assert expected[0] == 0 and "nrefs:2" in expected[1]
    assert (
        expected[2]
        == "2 sentences, 2 references\nthe first pair: big red dog runs. -> groß rot Hund rennt.\n"
    )
    assert evaluate({name: marked_up(lines) for name, lines in sides.items()}) == expected
    assert evaluate({"all.xml": as_wmt_xml(SOURCES, *REFERENCES)}) == expected
    assert evaluate({f"{n}.xml": as_wmt_xml(SOURCES, x) for n, x in enumerate(REFERENCES)}) == expected


def test_evaluate_shows_what_it_scores(evaluate):
    status, _, said = evaluate({"a.tsv": "dog\x1b[2J.\tHund.\ncat.\t\n", "b.tsv": "red dog.\trot Hund.\n"})
    assert status == 0 and "the first pair: dog\\x1b[2J. -> Hund." in said
    assert "3 sentences, 1 reference\n" in said and "1 of 3 pairs have a blank side" in said
    assert "BLEU is 0 however good" in evaluate({"a.tsv": "cat.\tKatze.\n"})[2]


@pytest.mark.parametrize(
    ("files", "flags", "message"),
    [
        ({"en": "dog, cat.\n", "de": "Hund, Katze.\n"}, ["--spreadsheet"], "leave --spreadsheet out"),
        ({"a.tsv": "dog.\tHund.\n", "de": "Hund.\n"}, [], "a.tsv is a table, so give it alone"),
        ({"a": "dog.\tHund.\ncat.\tKatze.\n", "de": "Hund.\nKatze.\n"}, [], "a tab in most lines"),
        ({"a.csv": 'red.;rot.\n"dog.;Hund.\ncat.";Katze.\n'}, [], "lines 2 to 3"),
        ({"en": "dog.\n", "de": "Hund.\n", "more": "<refs><r>Hund.</r></refs>"}, [], "the markup <refs>"),
        ({"en": "dog.\n", "de": "Hund.\n", "more": marked_up("ab")}, [], "more has 2"),
        ({"en": "dog.\rcat.\r\n", "de": "Hund.\rKatze.\r\n"}, [], "carriage returns"),
    ],
)
def test_evaluate_never_scores_a_part_or_a_misreading_of_a_test_set(evaluate, files, flags, message):
    status, shown, said = evaluate(files, *flags)
    assert (status, shown) == (1, "") and message in said


def test_both_readings_of_quotes_have_a_flag(evaluate):
    files = {"a.tsv": '"dog, cat."\t"Hund, Katze."\n'}
    assert evaluate(files)[0] == 1
    assert "pair: dog, cat. ->" in evaluate(files, "--spreadsheet")[2]
    assert 'pair: "dog, cat." ->' in evaluate(files, "--literal-quotes")[2]


def test_translate_takes_the_segments_of_markup(translate):
    expected = translate("\n".join(SOURCES))
    assert translate(marked_up(SOURCES)) == translate(as_wmt_xml(SOURCES)) == expected
    assert translate(as_wmt_xml(SOURCES).replace('"en"', '"fr"'), "--languages", "fr", "de") == expected


@pytest.mark.parametrize(
    ("content", "shown", "message"),
    [
        (
            b"cat.\ndog.\n" + b"red " * 2_500_000,
            "Katze.\nHund.\n",
            "line 3, is longer than the limit of 100,000",
        ),
        (b"cat.\n\xe4\n", "Katze.\n", "line 2, is not UTF-8"),
        (b"<!DOCTYPE html>\n<html>cat.</html>\n", "", "the markup <html>"),
    ],
    ids=["long", "latin", "html"],
)
def test_a_refused_line_costs_no_earlier_result(run_dir, monkeypatch, capsys, content, shown, message):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(file := io.BytesIO(content)))
    assert cli.main(["translate", str(run_dir)]) == 1
    found = capsys.readouterr()
    assert found.out == shown and message in found.err and file.tell() < 600_000


def test_the_limit_on_a_line_holds_in_python(run_dir):
    translator, longest = translation.load(run_dir), "cat.".ljust(100_000)
    results = translator.stream([longest, longest + " "])
    assert next(results)[0].text == "Katze."
    with pytest.raises(pf.DataError, match="line 2 is longer than the limit of 100,000"):
        next(results)
    with pytest.raises(pf.DataError, match="line 2 is longer"):
        translator.translate(["cat.", "dog. " * 2_000_000])


def test_long_lines_are_not_read_a_thousand_ahead(run_dir):
    read = itertools.count()
    next(translation.load(run_dir).stream("cat.".ljust(100_000) for _ in read))
    assert next(read) == 10


@pytest.fixture(scope="module")
def chinese(tmp_path_factory):
    """A run into Chinese, and the command that made it, less --run-dir."""
    folder = tmp_path_factory.mktemp("chinese")
    (pairs := folder / "pairs.tsv").write_text(
        "A dog runs.\t狗在公园里跑。\nA cat sleeps.\t猫在家里睡觉。\n", "utf-8"
    )
    command = f"train {TINY} --no-compile --precision fp32 --warmup-steps 10 --learning-rate 0.01"
    command = [*command.split(), "--valid-every", "30", "--train", str(pairs), "--valid", str(pairs)]
    assert cli.main([*command, "--steps", "60", "--run-dir", str(folder / "run")]) == 0
    return folder / "run", pairs, command


def test_a_chinese_run_validates_and_scores_by_characters(chinese, capsys):
    run, pairs, command = chinese
    assert pf.read_history(run)[-1]["val_bleu"] == pytest.approx(100)
    for arguments in ([*command, "--steps", "60", "--run-dir", str(run)], ["evaluate", str(run), str(pairs)]):
        assert cli.main(arguments) == 0
        assert "BLEU 100.00  nrefs:1|case:mixed|eff:no|tok:zh" in capsys.readouterr().out
    assert cli.main(["evaluate", str(run), str(pairs), "--tokenize", "13a"]) == 0
    assert "BLEU 0.00  nrefs:1|case:mixed|eff:no|tok:13a" in capsys.readouterr().out


def test_a_tokenizer_that_the_user_chose_stays_the_runs_own(chinese, tmp_path, capsys):
    _, pairs, command = chinese
    command = [*command, "--steps", "1", "--run-dir", str(tmp_path)]
    assert cli.main([*command, "--tokenize", "13a"]) == cli.main([*command, "--tokenize", "13a"]) == 0
    assert "validation BLEU will be 0" in capsys.readouterr().err
    assert cli.main(["evaluate", str(tmp_path), str(pairs)]) == 0
    assert "tok:13a" in capsys.readouterr().out
    assert cli.main(command) == 0 and translation.read_config(tmp_path).tokenize == "13a"
    assert cli.main([*command, "--tokenize", "auto"]) == 1


def test_a_chinese_run_of_0_3_0_is_scored_anew_and_keeps_its_best(chinese, tmp_path, monkeypatch, capsys):
    _, pairs, command = chinese
    command = [*command, "--run-dir", str(tmp_path)]
    with monkeypatch.context() as patch:  # 0.3.0 recorded "13a" alone, and saved no tokenizer with the best
        patch.setattr(HookRunner, "state_dict", lambda _: {"supervisor": {"best_step": 60, "best_bleu": 0.0}})
        assert cli.main([*command, "--steps", "60"]) == 0
    (record := tmp_path / "run.json").write_text(record.read_text().replace('"auto"', '"13a"'))
    capsys.readouterr()
    assert cli.main(["evaluate", str(tmp_path), str(pairs)]) == 0
    assert "BLEU 100.00" in capsys.readouterr().out

    # The next checkpoint beats the recorded 0, but not the true 100.
    monkeypatch.setattr(Validation, "_measure", lambda *_: {"bleu": 50.0})
    assert cli.main([*command, "--steps", "61"]) == 0
    assert "by zh, not 13a; the best checkpoint so far, step 60, scores 100.00" in capsys.readouterr().err
    assert_identical(translation.load(tmp_path).params, translation.load(tmp_path, 60).params)
    assert cli.main([*command, "--steps", "62", "--tokenize", "13a"]) == 0
    assert "by 13a, not zh" in capsys.readouterr().err
    assert cli.main([*command, "--steps", "63", "--tokenize", "char"]) == 1
