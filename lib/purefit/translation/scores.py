"""Corpus BLEU and chrF, as the `sacrebleu` command computes them."""

import itertools
import re
import warnings
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, cast, get_args

from sacrebleu.metrics import BLEU, CHRF
from sacrebleu.metrics.base import Metric
from sacrebleu.significance import PairedTest

from purefit.errors import ConfigError, DataError, WrongTypeError
from purefit.translation.config import Tokenize

_CHINESE = "\u3005-\u3007\u3100-\u312f\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U0003ffff"
# Scripts without spaces that sacreBLEU's "zh" leaves in one piece.
_OTHER_UNSPACED = (
    "\u3041-\u30fa\u30fc-\u30ff\u31f0-\u31ff\uff66-\uff9f"  # Japanese kana
    "\u0e00-\u109f\u1780-\u17ff\u19e0-\u19ff\ua9e0-\ua9ff\uaa60-\uaa7f"  # Thai, Lao, Tibetan, Burmese, Khmer
    "\u1950-\u19df\u1a20-\u1aaf\uaa80-\uaadf"  # the Tai scripts
    "\u1a00-\u1a1f\u1b00-\u1b7f\u1bc0-\u1bff\ua980-\ua9df"  # Buginese, Balinese, Batak, Javanese
    "\ua000-\ua4cf"  # Yi
)
_UNSPACED = re.compile(f"[{_CHINESE}{_OTHER_UNSPACED}]")
_NOT_CHINESE = re.compile(f"[{_OTHER_UNSPACED}]")
# Each Korean syllable counts as a word, so that Korean with some Chinese characters stays spaced text.
_SPACED_WORD = re.compile(f"[\uac00-\ud7a3]|[^\\W\\d_\uac00-\ud7a3{_CHINESE}{_OTHER_UNSPACED}]+")
_LONGEST_NGRAM = 4


class Score(NamedTuple):
    value: float  # 0 to 100
    signature: str  # the settings behind it, to be cited with it


class Estimate(NamedTuple):
    value: float  # on the whole test set
    mean: float  # over its resamples
    margin: float  # half the width of the 95% confidence interval


class Comparison(NamedTuple):
    system: Estimate
    baseline: Estimate
    p_value: float  # of a difference this large, in either direction, between systems that are equally good
    signature: str


def choose_tokenizer(references: Iterable[str], tokenize: Tokenize = "auto") -> Tokenize:
    """`tokenize` or, for "auto", the sacreBLEU tokenizer that suits the script of the references."""
    if tokenize not in get_args(Tokenize):
        raise ConfigError(f"tokenize must be one of {', '.join(get_args(Tokenize))}, not {tokenize!r}")
    if tokenize != "auto":
        return tokenize
    sentences = [text for text in references if text and text.strip()]
    # A name in Chinese characters does not make an English sentence Chinese, nor one sentence a test set.
    unspaced = [
        text
        for text in sentences
        if (letters := len(_UNSPACED.findall(text))) and letters >= len(_SPACED_WORD.findall(text))
    ]
    if not unspaced or 5 * len(unspaced) < len(sentences):
        return "13a"
    text = "".join(unspaced)
    return "zh" if 20 * len(_NOT_CHINESE.findall(text)) < len(_UNSPACED.findall(text)) else "char"


def are_too_short(sentences: Iterable[str], tokenize: Tokenize) -> bool:
    """Whether BLEU is 0 for these sentences, even against themselves."""
    split = BLEU(tokenize=tokenize).tokenizer
    return all(len(split(text).split()) < _LONGEST_NGRAM for text in sentences)


def score(
    hypotheses: Sequence[str], references: Sequence[Sequence[str]], *, tokenize: Tokenize = "auto"
) -> dict[str, Score]:
    """BLEU and chrF of plain text. Each item of `references` has one sentence for each hypothesis.

    `tokenize` is sacreBLEU's, and BLEU's signature names it. "auto" takes "zh" for Chinese references, "char"
    for other scripts without spaces, and otherwise "13a". "none" is for text that is tokenised already.
    """
    metrics = _metrics([hypotheses], references, tokenize)
    return {
        name: Score(metric.corpus_score(hypotheses, references).score, str(metric.get_signature()))
        for name, metric in metrics.items()
    }


def compare(
    hypotheses: Sequence[str],
    baseline: Sequence[str],
    references: Sequence[Sequence[str]],
    *,
    tokenize: Tokenize = "auto",
) -> dict[str, Comparison]:
    """BLEU and chrF of two systems' translations, with sacreBLEU's paired bootstrap test (Koehn, 2004).

    The arguments are as for `score`. The test set is resampled 1,000 times, with sacreBLEU's own seed.
    """
    metrics = _metrics([hypotheses, baseline], references, tokenize)
    systems = [("baseline", baseline), ("system", hypotheses)]
    signatures, results = PairedTest(systems, metrics, references, test_type="bs")()
    comparisons = {}
    for name, (full_name, signature) in zip(metrics, signatures.items(), strict=True):
        theirs, ours = cast(list[Any], results[full_name])
        # sacreBLEU counts the resamples whose difference is strictly greater, so for two equal systems it
        # finds none, and calls the difference significant.
        p_value = 1.0 if ours.score == theirs.score else ours.p_value
        estimates = (Estimate(float(one.score), float(one.mean), float(one.ci)) for one in (ours, theirs))
        comparisons[name] = Comparison(next(estimates), next(estimates), p_value, str(signature))
    return comparisons


def _metrics(
    systems: Sequence[Sequence[str]], references: Sequence[Sequence[str]], tokenize: Tokenize
) -> dict[str, Metric]:
    """The metrics for these systems' hypotheses, which must be in step with the references."""
    if any(isinstance(texts, str) for texts in (*systems, *references)):
        raise WrongTypeError("expected a list of hypotheses, and a list of lists of references")
    lengths = [len(reference) for reference in references]
    for count in map(len, systems):
        if not count or set(lengths) != {count}:
            raise DataError(f"cannot score {count} sentences against references of {lengths} sentences")
    chosen = choose_tokenizer(itertools.chain.from_iterable(references), tokenize)
    if short := next((texts for texts in systems if are_too_short(texts, chosen)), None):
        suited = choose_tokenizer(itertools.chain.from_iterable(references))
        warnings.warn(
            f"BLEU is 0 however good the translations are: it counts runs of {_LONGEST_NGRAM} tokens, and "
            f"with the tokenizer {chosen} no translation is that long; "
            + ("go by chrF" if are_too_short(short, suited) else f"set tokenize to {suited}"),
            stacklevel=3,
        )
    return {"BLEU": BLEU(tokenize=chosen, force=chosen == "none"), "chrF": CHRF()}


def bleu(hypotheses: Sequence[str], references: Sequence[str], tokenize: Tokenize) -> float:
    """BLEU alone, against one reference."""
    metric = BLEU(tokenize=choose_tokenizer(references, tokenize), force=True)
    return metric.corpus_score(hypotheses, [references]).score
