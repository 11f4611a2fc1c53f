"""One step of beam search: which continuations finish, which go on, and which sentences are settled.

It is an ONNX graph, so that the same step runs between those of any decoder (`beams`), and in one loop with
a small model's (`alone`).
"""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from purefit.translation.packing import BOS, EOS
from purefit.translation.search.network import NEVER, Hypothesis

if TYPE_CHECKING:
    from purefit.translation.search.writing import Graph

# A prefix is given up once it could not win with this many more tokens, even if they cost nothing. To allow
# for every length up to the limit takes 40% more steps, for prefixes that real models do not complete.
_LOOK_AHEAD = 4
NONE = Hypothesis([], -math.inf)  # from a model that gives NaN


def length_divisor(length: Any, length_penalty: float) -> Any:
    """`((5 + length) / 6) ** length_penalty` (Wu et al., 2016). The length counts EOS."""
    return ((5 + length) / 6) ** length_penalty


def largest_divisor(length: Any, limit: Any, length_penalty: float) -> Any:
    """That which a prefix of `length` tokens may hope for."""
    return length_divisor(np.minimum(length + _LOOK_AHEAD, limit), length_penalty)


class Beams(NamedTuple):
    """What a step changes. Here and in `Rules`, a field is an array, or its name in a graph."""

    prefixes: Any  # [sentences, beams, length], from BOS on
    scores: Any  # [sentences, beams]
    results: Any  # [sentences, n_best, length]: the best that have finished, padded with EOS
    result_scores: Any  # [sentences, n_best], and -inf where there is none yet

    def of(self, sentences: np.ndarray) -> "Beams":
        return Beams(*(field[sentences] for field in self))


class Rules(NamedTuple):
    beam: Any  # [1]
    divisors: Any  # [lengths]
    limits: Any  # [sentences, 1]
    largest_divisors: Any  # [sentences, lengths]

    def of(self, sentences: np.ndarray) -> "Rules":
        return self._replace(limits=self.limits[sentences], largest_divisors=self.largest_divisors[sentences])


def start(limits: np.ndarray, beam: int, length_penalty: float, n_best: int) -> tuple[Beams, Rules]:
    """Each sentence begins with one beam, and is cut off after its number of tokens in `limits`."""
    count, lengths, limits = len(limits), np.arange(limits.max() + 1), limits[:, None]
    divisors = length_divisor(lengths, length_penalty).astype(np.float32)
    largest = largest_divisor(lengths, limits, length_penalty).astype(np.float32)
    prefixes, results = (np.full((count, width, 1), BOS) for width in (1, n_best))
    beams = Beams(prefixes, np.zeros((count, 1), np.float32), results, np.full((count, n_best), NEVER))
    return beams, Rules(np.array([beam]), divisors, limits, largest)


def inputs(graph: "Graph") -> tuple[Beams, Rules]:
    """Make each field an input of `graph`, under its own name."""
    beams, rules = start(np.array([1]), 1, 0.0, 1)
    return Beams(*graph.inputs_like(**beams._asdict())), Rules(*graph.inputs_like(**rules._asdict()))


def write(graph: "Graph", old: Beams, rules: Rules, ranked: Sequence[str]) -> tuple[Beams, str, str]:
    """Take each sentence's likeliest continuations, as `ranking` gives them.

    Each prefix has one EOS, so twice the beam of those leaves a full beam of others. Gives the new beams,
    their parents `[sentences, beams]`, and whether each sentence goes on `[sentences, 1]`.
    """
    (sums, parents, tokens), op, constant = ranked, graph.op, graph.constant
    first, last, never = constant([0]), constant([-1]), constant(NEVER)
    length = op("Shape", old.prefixes, start=2)  # with the new token, and without BOS
    longer = op("Concat", graph.rows(old.prefixes, parents), op("Unsqueeze", tokens, last), axis=2)
    ends = op("Or", op("Equal", tokens, constant(EOS)), op("GreaterOrEqual", length, rules.limits))

    # Those that end among the `beam` likeliest compete with the results so far. NaN is greater than nothing.
    final = op("Where", op("And", ends, op("Greater", sums, never)), sums, never)
    final = op("Div", op("Slice", final, first, rules.beam, last), op("Gather", rules.divisors, length))
    n_best = op("Shape", old.result_scores, start=1)
    result_scores, best = graph.ops("TopK", 2, op("Concat", old.result_scores, final, axis=1), n_best)
    padded = op("Pad", old.results, constant([0, 1]), constant(EOS), last)
    results = graph.rows(op("Concat", padded, longer, axis=1), best)

    # The others go on, for as long as the best of them could overtake the last result.
    scores, kept = graph.highest(op("Where", ends, never, sums), rules.beam)
    column = functools.partial(op, "Gather", axis=1)
    hope = op("Div", column(scores, first), column(rules.largest_divisors, length))
    new = Beams(graph.rows(longer, kept), scores, results, result_scores)
    return new, op("GatherElements", parents, kept, axis=1), op("Greater", hope, column(result_scores, last))


def run(beams: Beams, rules: Rules, ranked: Sequence[np.ndarray]) -> tuple[Beams, np.ndarray, np.ndarray]:
    """The step that `write` describes, on arrays."""
    sums, parents, tokens = ranked
    arrays = {"sums": sums.astype(np.float32), "parents": parents, "tokens": tokens}
    *new, parents, goes_on = _session().run(None, arrays | beams._asdict() | rules._asdict())
    return Beams(*new), parents, goes_on


def hypotheses(results: np.ndarray, result_scores: np.ndarray) -> Iterator[list[Hypothesis]]:
    """Each sentence's, the best first."""
    for rows, scores in zip(results[:, :, 1:].tolist(), result_scores.tolist(), strict=True):
        words = (list(itertools.takewhile(lambda token: token != EOS, row)) for row in rows)
        yield [one for one in map(Hypothesis, words, scores) if one.score > -math.inf] or [NONE]


@functools.cache
def _session() -> Any:
    from purefit.translation.search.writing import INT, Graph  # only now: onnx is slow to import

    graph = Graph()
    ranked = graph.input("sums", 2), graph.input("parents", 2, INT), graph.input("tokens", 2, INT)
    new, parents, goes_on = write(graph, *inputs(graph), ranked)
    graph.outputs(*new, parents, goes_on)
    return graph.session(threads=1)
