"""`score`, and the tools of `translate` and `evaluate`, on two briefly trained toy runs."""

import io
import itertools
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from purefit import cli, translation
from purefit.translation.packing import EOS
from purefit.translation.search.writing import INT, Graph
from tests.translation.models import full_pass

WORDS = {"dog": "Hund", "cat": "Katze", "runs": "läuft", "red": "rot", "big": "groß"}
PAIRS = [(" ".join(x) + ".", " ".join(map(WORDS.get, x)) + ".") for x in itertools.permutations(WORDS, 4)]
SOURCES, TARGETS = zip(*PAIRS[::5], strict=True)
TINY = "--vocabulary 300 --width 32 --heads 2 --feed-forward 64 --encoder-layers 1 --decoder-layers 1"
TINY += " --max-length 16 --batch-tokens 256 --warmup-steps 10 --learning-rate 0.01 --average-decay 0"
TINY += " --optimizer adam --decay-steps None --weight-decay 0 --dropout 0.1 --length-penalty 1"


def text(lines):
    return "".join(f"{line}\n" for line in lines)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """With the runs `a` and `b`, and the test set `en` and `de`."""
    folder = tmp_path_factory.mktemp("using")
    for name, lines in {
        "en": SOURCES,
        "de": TARGETS,
        "short": TARGETS[1:],
        "pairs.tsv": map("\t".join, PAIRS),
    }.items():
        (folder / name).write_text(text(lines), "utf-8")
    for name, steps in (("a", 50), ("b", 25)):
        flags = f"--train {folder}/pairs.tsv --run-dir {folder / name} --steps {steps} --seed {steps}"
        assert cli.main(f"train {TINY} --no-compile --precision fp32 {flags}".split()) == 0
    return folder


@pytest.fixture
def command(folder, monkeypatch, capsys):
    """Run a command in that folder, and give its standard output or, if it must fail, its error."""
    monkeypatch.chdir(folder)

    def command(words, lines=SOURCES, *, fails=False):
        capsys.readouterr()
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(text(lines).encode())))
        status, (shown, said) = cli.main(words.split()), capsys.readouterr()
        assert bool(status) == fails, said
        assert not (fails and shown)
        return said.splitlines()[-1] if fails else shown

    return command


def test_score_prints_each_pairs_teacher_forced_log_probability_first(command, tmp_path):
    ours, pairs = (
        translation.load("a"),
        [*PAIRS[:3], ("dog.", ""), ("", "Hund."), ("cat " * 30, "Katze " * 40)],
    )
    for name, lines in zip(("src", "tgt"), zip(*pairs, strict=True), strict=True):
        (tmp_path / name).write_text(text(lines), "utf-8")
    rows = [line.split("\t") for line in command(f"score a {tmp_path}/src {tmp_path}/tgt").splitlines()]
    for (value, count), (source, target) in zip(rows, map(ours.tokenizer.encode, pairs), strict=True):
        [log_probs] = full_pass(ours.params, ours.config.model, [(source, target)])
        expected = -torch.nn.functional.nll_loss(log_probs, torch.tensor([*target, EOS]), reduction="sum")
        assert (float(value), int(count)) == (pytest.approx(expected.item(), rel=1e-5), len(target) + 1)


def test_the_score_of_a_translation_is_what_search_found_for_it(command):
    rows = [line.split("\t") for line in command("translate a b --n-best 1 --length-penalty 0").splitlines()]
    both = translation.Ensemble(map(translation.load, "ab"))
    expected = [one.log_probability for one in both.score(zip(SOURCES, (x[2] for x in rows), strict=True))]
    assert [float(row[1]) for row in rows] == pytest.approx(expected, abs=1e-3)
    shown = [float(line.split()[0]) for line in command("score a b pairs.tsv").splitlines()]
    assert shown == pytest.approx([one.log_probability for one in both.score(PAIRS)], abs=1e-5)


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        ("--prefix Maus", {"prefix": "Maus"}),
        ("--prefixes de", {"prefix": TARGETS}),
        ("--sample 1 --temperature 9 --top-k 3", {"seed": 1, "temperature": 9, "top_k": 3}),
        ("--sample 1 --temperature 9 --top-p 0.1", {"seed": 1, "temperature": 9, "top_p": 0.1}),
    ],
)
def test_the_flags_of_translate_are_the_options_of_python(command, flags, options):
    expected = translation.load("b").translate(SOURCES, **options)
    assert command(f"translate b {flags}") == text(expected) != command("translate b")


def test_int8_reaches_the_search(command, monkeypatch):
    monkeypatch.setattr("purefit.translation.search.graphs._LEAST_INT8", 0)
    exact, rounded = (command(f"translate a --n-best 1 --precision {name}") for name in ("fp32", "int8"))
    scores = [[float(line.split("\t")[1]) for line in shown.splitlines()] for shown in (exact, rounded)]
    assert scores[0] != scores[1] == pytest.approx(scores[0], abs=0.1)


def test_the_runtimes_lack_of_memory_is_one_line(command, monkeypatch):
    graph = Graph()
    graph.output("y", graph.op("ConstantOfShape", graph.input("shape", 1, INT)))
    monkeypatch.setattr(translation, "load", lambda *_, **__: graph.session(1).run(None, {"shape": [2**55]}))
    assert "out of memory" in command("translate a", fails=True)


def test_an_open_pipe_gets_an_answer_to_each_line(folder):
    arguments = [sys.executable, "-m", "purefit", "translate", folder / "a"]
    with subprocess.Popen(arguments, 0, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        with ThreadPoolExecutor(1) as pool, process.stdin:
            for line, expected in zip(
                SOURCES, translation.load(folder / "a").translate(SOURCES[:3]), strict=False
            ):
                process.stdin.write(f"{line}\n".encode())
                assert pool.submit(process.stdout.readline).result(60).decode() == f"{expected}\n"
        assert process.wait() == 0


def test_evaluate_keeps_its_hypotheses_and_scores_them_again(command, tmp_path):
    scores = command(f"evaluate a b en de --output {tmp_path}/kept")
    assert (tmp_path / "kept").read_text("utf-8") == command("translate a b") != command("translate b")
    assert command(f"evaluate --hypotheses {tmp_path}/kept en de") == scores
    assert command(f"evaluate --hypotheses {tmp_path}/kept de") == scores


def test_hypotheses_are_compressed_by_their_name(command, tmp_path):
    scores = command(f"evaluate a en de --output {tmp_path}/kept.gz")
    assert command(f"evaluate en de --hypotheses {tmp_path}/kept.gz") == scores


def test_a_comparison_equals_the_sacrebleu_commands(command, tmp_path):
    for name in "ab":
        command(f"evaluate {name} en de --output {tmp_path / name}")
    shown = command("evaluate a en de --baseline b")
    assert shown == command(f"evaluate --hypotheses {tmp_path}/a --baseline {tmp_path}/b de")
    flags = f"de -i {tmp_path}/b {tmp_path}/a -m bleu chrf --paired-bs --format text --width 2 --quiet"
    theirs = subprocess.check_output(
        [sys.executable, "-X", "utf8", "-m", "sacrebleu", *flags.split()]
    ).decode()
    cells, p_values = re.findall(r"[\d.]+ \([\d.]+ ± [\d.]+\)", theirs), re.findall(r"p = [\d.]+", theirs)
    for line, baseline, system, p in zip(shown.splitlines(), cells[:2], cells[2:], p_values, strict=True):
        assert f" {system}  baseline {baseline}  {p}  nrefs:1|bs:1000|".replace("±", "+-") in line


def test_equal_systems_do_not_differ_significantly():
    found = translation.compare(SOURCES[:5], SOURCES[:5], [TARGETS[:5]])
    assert [one.p_value for one in found.values()] == [1, 1]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("translate a en", "the text on standard input"),
        ("translate a --top-k 3", "needs a seed"),
        ("translate a --prefix x --prefixes de", "not both"),
        ("translate a --prefixes absent", "cannot read absent"),
        ("score", "a run's folder"),
        ("score a", "two text files"),
        ("score a en short", "the same number of lines"),
        ("score en de", "not a folder"),
        ("evaluate", "a run's folder"),
        ("evaluate a en de --output de", "would overwrite de"),
        ("evaluate a en de --output a/tokenizer.json", "would overwrite a/tokenizer.json"),
        ("evaluate a en de --output -", "name a file"),
        ("evaluate de de --hypotheses de", "reads like a reference"),
        ("train --run-dir c --train en de --train pairs.tsv", "--train is given twice"),
        ("evaluate a en de --output absent/kept", "a folder that exists"),
        ("evaluate a pairs.tsv --baseline de", "de has 24 translations, but the test set has 120"),
        ("evaluate a en de --hypotheses de", "use --baseline"),
        ("evaluate de --hypotheses de --beam 2", "--beam is for a run"),
        ("evaluate de --hypotheses pairs.tsv", "holds both languages"),
        ("evaluate de --hypotheses de --baseline a", "two text files"),
    ],
)
def test_a_mistake_is_one_line_before_any_result(command, words, message):
    said = command(words, fails=True)
    assert said.startswith("purefit: error: ") and message in said
