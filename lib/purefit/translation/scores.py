"""Corpus BLEU and chrF, as the `sacrebleu` command computes them."""

import itertools
import re
import warnings
from collections.abc import Iterable, Sequence
from typing import NamedTuple, get_args

from sacrebleu.metrics import BLEU, CHRF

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
    if isinstance(hypotheses, str) or any(isinstance(reference, str) for reference in references):
        raise WrongTypeError("expected a list of hypotheses, and a list of lists of references")
    lengths = [len(reference) for reference in references]
    if not hypotheses or set(lengths) != {len(hypotheses)}:
        raise DataError(f"cannot score {len(hypotheses)} sentences against references of {lengths} sentences")
    chosen = choose_tokenizer(itertools.chain.from_iterable(references), tokenize)
    if are_too_short(hypotheses, chosen):
        suited = choose_tokenizer(itertools.chain.from_iterable(references))
        warnings.warn(
            f"BLEU is 0 however good the translations are: it counts runs of {_LONGEST_NGRAM} tokens, and "
            f"with the tokenizer {chosen} no translation is that long; "
            + ("go by chrF" if are_too_short(hypotheses, suited) else f"set tokenize to {suited}"),
            stacklevel=2,
        )
    return {
        name: Score(metric.corpus_score(hypotheses, references).score, str(metric.get_signature()))
        for name, metric in {"BLEU": BLEU(tokenize=chosen, force=chosen == "none"), "chrF": CHRF()}.items()
    }


def bleu(hypotheses: Sequence[str], references: Sequence[str], tokenize: Tokenize) -> float:
    """BLEU alone, against one reference."""
    metric = BLEU(tokenize=choose_tokenizer(references, tokenize), force=True)
    return metric.corpus_score(hypotheses, [references]).score
