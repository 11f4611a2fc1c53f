"""Beam search on one run's weights, on the CPU: purefit's, CTranslate2's, and one without a cache.

Each goes from text to text, in batches of like length, with the same threads, beam and penalty.
CTranslate2 divides by `length ** penalty` and stops at the first `beam` finished hypotheses, so it takes
fewer steps and some of its translations differ. Its length limit is that of the longest source.
"""

import functools
import itertools
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch

from benchmarks.peers import uncached, widening
from benchmarks.peers.turns import Contestant
from purefit import translation
from purefit.translation.corpus import reading
from purefit.translation.translator import EXTRA_TOKENS

BEAM = 4
LEAST_AGREEMENT = {"purefit": 1, "CTranslate2": 0.8, "no cache": 0.98}  # with the same weights, in fp32
Search = Callable[[list[str]], list[str]]


class Job(NamedTuple):
    run: Path
    source: Path
    base: bool  # at Transformer-base's size
    one_by_one: bool  # a call for each line

    def lines(self) -> list[str]:
        count = 1000 if not self.one_by_one else 20 if self.base else 200
        return list(itertools.islice(filter(str.strip, reading.lines(self.source)), count))

    def trial(self) -> list[str]:
        """Lines to warm up on, and to choose settings by. A pass over all takes a minute at the base size."""
        return self.lines()[:: 8 if self.base else 1]

    def called(self, search: Search) -> Search:
        return (lambda lines: [search([line])[0] for line in lines]) if self.one_by_one else search


def served(ours, job: Job, precision: str) -> Search:
    """CTranslate2, with its threads within or across batches and the batch size that a trial finds best."""
    import ctranslate2  # only these rows need it

    threads, names, tokenizer = torch.get_num_threads(), ours.tokenizer.names(), ours.tokenizer
    numbers, penalty = {name: number for number, name in enumerate(names)}, ours.config.length_penalty
    kind = "float32" if precision == "fp32" else precision
    with tempfile.TemporaryDirectory() as folder:
        translation.export(ours, folder)
        models = [
            ctranslate2.Translator(
                folder, compute_type=kind, inter_threads=across, intra_threads=threads // across
            )
            for across in {1, threads}
        ]

    def translate(model, size, lines):
        sources = [[names[token] for token in tokens] for tokens in tokenizer.encode(lines)]
        results = model.translate_batch(  # it sorts by length itself
            sources,
            max_batch_size=size,
            beam_size=BEAM,
            length_penalty=penalty,
            max_decoding_length=max(map(len, sources)) + EXTRA_TOKENS,
        )
        return tokenizer.decode([[numbers[name] for name in one.hypotheses[0]] for one in results])

    def chosen(model, size):
        return job.called(functools.partial(translate, model, size))

    @functools.cache
    def seconds(model, size):
        chosen(model, size)(lines[:2])
        began = time.perf_counter()
        chosen(model, size)(lines)
        return time.perf_counter() - began

    lines, sizes = job.trial(), (1,) if job.one_by_one else (64, 32) if job.base else (64, 16, 32, 128)
    model = min(models, key=lambda model: seconds(model, sizes[0]))
    return chosen(model, min(sizes, key=lambda size: seconds(model, size)))


def _work(job: Job, kind: str, precision: str, pause):
    ours, lines, trial = translation.load(job.run), job.lines(), job.trial()
    if kind == "no cache":  # it is slow, so it takes every fifth line
        lines = trial = lines[::5]
    expected = ours.translate(trial, beam=BEAM)
    ours = widening.to_base_size(ours) if job.base else ours
    if kind == "CTranslate2":
        search = served(ours, job, precision)
    elif kind == "no cache":  # settled sentences stay in its batches, so small ones are the fastest
        search = functools.partial(uncached.translate, ours, beam=BEAM, size=8)
    else:
        search = job.called(functools.partial(ours.translate, beam=BEAM, precision=precision))
    del ours
    least = LEAST_AGREEMENT[kind] if precision == "fp32" and not job.base else 0
    _require_agreement(f"{kind} in {precision}", search(trial), expected, least)
    for _ in range(2):  # the first two turns are not timed, and that check has been the warm-up
        pause(0)
    while True:
        pause(len(search(lines)))


def _require_agreement(name: str, found: list[str], expected: list[str], least: float) -> None:
    """A contestant that translates otherwise does other work."""
    share = sum(a == b for a, b in zip(found, expected, strict=True)) / len(found)
    assert share >= least, f"{name} gives purefit's translation of only {share:.1%}"
    overlap = translation.score(found, [expected])["chrF"].value
    assert overlap >= 80, f"{name} has a chrF of only {overlap:.1f} against purefit's translations"


def contestants(job: Job) -> list[Contestant]:
    entries = list(itertools.product(["purefit", "CTranslate2"], ["fp32", "int8"]))
    entries += [] if job.base or job.one_by_one else [("no cache", "fp32")]
    return [Contestant(", ".join(entry), functools.partial(_work, job, *entry)) for entry in entries]


def bleu_by_precision(run: Path, files: tuple[Path, Path]) -> list[float]:
    """In fp32 and in int8."""
    ours, (sources, references) = translation.load(run), (list(reading.lines(path)) for path in files)
    found = (ours.translate(sources, beam=BEAM, precision=precision) for precision in ("fp32", "int8"))
    return [translation.score(hypotheses, [references])["BLEU"].value for hypotheses in found]
