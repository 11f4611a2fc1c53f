"""Ensembles, prefixes and the scores of given pairs, against full passes of the models."""

import copy
import dataclasses
import math
import pickle
import queue

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import purefit as pf
from purefit.translation import Ensemble, Tokenizer, Translator, translator
from purefit.translation.packing import BOS, EOS, PAD
from purefit.translation.search import batch
from tests.translation.models import TOKENIZER, full_pass, small_translator

LINES = ["a dog", "a", "dog a g", "gg o", "d"]
ONE, OTHER = small_translator(), small_translator(seed=1, width=8, decoder_layers=1, norm="pre")
BOTH = Ensemble([ONE, OTHER])
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture(autouse=True)
def _short(monkeypatch):
    monkeypatch.setattr(batch, "EXTRA_TOKENS", 3)  # random models never end


def next_log_probs(models, source, target):
    """`[positions, vocabulary]`, of the mean probability."""
    each = [full_pass(one.params, one.config.model, [(source, target)])[0].exp() for one in models]
    return torch.stack(each).mean(0).log()


def greedy(models, line, prefix=""):
    source, forced = TOKENIZER.encode([line, prefix])
    target, total = [], 0.0
    while len(target) < max(len(source), len(forced)) + 3 and EOS not in target:
        log_probs = next_log_probs(models, source, target)[-1]
        log_probs[[PAD, BOS] if target else [PAD, BOS, EOS]] = -torch.inf
        target.append(forced[len(target)] if len(target) < len(forced) else int(log_probs.argmax()))
        total += float(log_probs[target[-1]])
    return TOKENIZER.decode([target])[0], pytest.approx(total, rel=1e-5)


def about(results):
    return [[(text, pytest.approx(score, rel=1e-5)) for text, score in found] for found in results]


@settings(max_examples=15)
@given(st.lists(st.tuples(st.text(max_size=12), st.text(max_size=12)), max_size=4), st.booleans())
def test_a_pairs_score_is_its_teacher_forced_log_probability(pairs, as_ensemble):
    system, models = (BOTH, [ONE, OTHER]) if as_ensemble else (ONE, [ONE])
    expected = []
    for source, target in map(TOKENIZER.encode, pairs):
        log_probs = next_log_probs(models, source, target)
        total = sum(float(log_probs[place, token]) for place, token in enumerate([*target, EOS]))
        expected.append((pytest.approx(total, rel=1e-5), len(target) + 1))
    assert system.score(pairs) == expected


def test_a_pair_that_is_too_long_is_refused_after_those_before_it():
    scores = ONE.stream_scores([("a", "b" * 100), ("a" * 3000, "b"), ("a", "b")])
    assert next(scores).tokens == 102  # more than in any pair of training
    with pytest.raises(pf.DataError, match="pair 2 has more than 2,048 tokens"):
        next(scores)
    with pytest.raises(pf.PurefitError, match="expected pairs"):
        ONE.score(["ab", "cd"])


@pytest.mark.parametrize("device", DEVICES)
def test_an_ensemble_follows_the_mean_probability_and_a_prefix_is_kept_and_scored(device):
    system = Ensemble(
        dataclasses.replace(x, params=pf.tree.to_device(x.params, device)) for x in BOTH.members
    )
    prefixes = ["", "ein Hund", "x", "", "ä"]
    expected = [[greedy([ONE, OTHER], *pair)] for pair in zip(LINES, prefixes, strict=True)]
    assert list(system.stream(LINES, beam=1, prefix=prefixes)) == expected
    assert list(system.stream(LINES, seed=0, top_k=1, prefix=iter(prefixes))) == expected
    assert list(system.stream(LINES, beam=3)) == about(BOTH.stream(LINES, beam=3))
    assert system.score([("a", "b")])[0] == pytest.approx(BOTH.score([("a", "b")])[0], rel=1e-5)


def test_an_ensemble_of_a_model_with_itself_is_that_model():
    assert list(Ensemble([ONE, ONE]).stream(LINES, n_best=2)) == about(ONE.stream(LINES, n_best=2))


@pytest.mark.parametrize("options", [{"beam": 4}, {"seed": 1, "top_p": 0.9}])
def test_each_of_the_n_best_begins_with_its_prefix_and_other_lines_are_unchanged(options):
    lines, prefixes = ["a dog", "", "dog", "a. " * 30], ["ein Hund", "nie", "", "Zuerst"]
    forced, blank, free, long = ONE.stream(lines, n_best=3, prefix=prefixes, **options)
    assert len(forced) == 3 and all(text.startswith("ein Hund") for text, _ in forced)
    assert blank == [("", 0)] and [free] == about(ONE.stream(lines, n_best=3, **options))[2:3]
    assert long[0].text.startswith("Zuerst") and long[0].text.count("Zuerst") == 1
    assert ONE.translate(["a"], prefix="ein Hund", **options)[0].startswith("ein Hund")


@pytest.mark.parametrize("options", [{"beam": 1}, {"beam": 3, "n_best": 2}, {"seed": 0, "top_k": 9}])
def test_a_line_gives_the_same_alone_in_a_batch_and_by_torch(options):
    expected = about(small_translator(torch.float64).stream(LINES, **options))
    assert list(ONE.stream(LINES, **options)) == expected
    assert list(ONE.stream(LINES, read_ahead=1, **options)) == expected


def test_weights_in_bf16_translate():
    ours = small_translator(torch.bfloat16)
    for options in ({"beam": 1}, {"beam": 2}):
        found, expected = ([x[0].score for x in one.stream(LINES, **options)] for one in (ours, ONE))
        assert found == pytest.approx(expected, rel=0.05)


def test_batches_side_by_side_give_the_same_and_leave_the_threads_as_they_were(monkeypatch):
    together, threads = ONE.translate(LINES * 4, beam=2), torch.get_num_threads()
    monkeypatch.setattr(translator, "_BATCH_TOKENS", 64)
    with monkeypatch.context() as patched:
        patched.setattr(torch, "get_num_threads", lambda: 2)
        assert ONE.translate(LINES * 4, beam=2) == together
    assert torch.get_num_threads() == threads


def test_int8_is_used_for_a_model_that_is_large_enough_and_is_the_same_alone():
    ours = small_translator(width=512, encoder_layers=1, decoder_layers=1)
    ours = dataclasses.replace(ours, params=pf.tree.map(lambda x: x / 4, ours.params))  # or it is chaotic
    exact, rounded = ([x[0].score for x in ours.stream(LINES, beam=1, precision=p)] for p in ("fp32", "int8"))
    assert rounded != exact and rounded == pytest.approx(exact, rel=1e-3)
    alone = [x[0].score for x in ours.stream(LINES, beam=1, precision="int8", read_ahead=1)]
    assert alone == pytest.approx(rounded, rel=1e-5)


def test_lines_are_answered_when_no_more_are_waiting():
    lines = queue.SimpleQueue()
    results = ONE.stream(iter(lines.get_nowait, None), waiting=lambda: not lines.empty())
    for some in (LINES[:1], LINES[1:]):
        for line in some:
            lines.put(line)
        first = next(results)
        assert lines.empty()
        assert [x[0].text for x in (first, *(next(results) for _ in some[1:]))] == ONE.translate(some)


def test_a_translator_that_has_been_used_can_be_copied_and_given_other_weights():
    expected = ONE.translate(LINES)
    assert copy.deepcopy(ONE).translate(LINES) == pickle.loads(pickle.dumps(ONE)).translate(LINES) == expected
    other = small_translator(seed=2)
    assert (
        dataclasses.replace(ONE, params=other.params).translate(LINES) == other.translate(LINES) != expected
    )


@pytest.mark.parametrize("options", [{"beam": 1}, {"beam": 4}, {"seed": 0, "top_p": 0.5}])
def test_a_model_that_gives_nan_gives_one_result_for_each_line(options):
    broken = dataclasses.replace(ONE, params=pf.tree.map(lambda x: x * math.nan, ONE.params))
    assert [len(broken.translate(lines, **options)) for lines in (LINES, LINES[:1])] == [5, 1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"top_k": 3}, "needs a seed"),
        ({"top_p": 0.5}, "needs a seed"),
        ({"seed": 0, "beam": 2}, "no beam"),
        ({"seed": 0, "top_k": 0}, "top_k must"),
        ({"seed": 0, "top_k": 2.5}, "top_k must"),
        ({"seed": 0, "top_p": 0}, "top_p must"),
        ({"seed": 0, "top_p": math.nan}, "top_p must"),
        ({"precision": "fp16"}, "precision must"),
        ({"prefix": ["a"]}, "line 2 has no prefix"),
        ({"prefix": ["a"] * 6}, "more prefixes than the 5 lines"),
        ({"prefix": "a" * 3000}, "prefix of line 1 has more than 2,048 tokens"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(pf.PurefitError, match=message):
        ONE.translate(LINES, **options)


def test_what_cannot_work_together_is_refused():
    backwards = dataclasses.replace(ONE, config=dataclasses.replace(ONE.config, languages=("de", "en")))
    strange = Translator(ONE.params, ONE.config, Tokenizer.train(["a cat"], 260))
    for members, message in (
        ([], "one or more"),
        ([ONE, strange], "tokenizers"),
        ([ONE, backwards], "opposite"),
    ):
        with pytest.raises(pf.PurefitError, match=message):
            Ensemble(members)
    with pytest.raises(pf.ConfigError, match="int8 needs"):
        small_translator(torch.float64).translate(LINES, precision="int8")
