"""Corpus BLEU and chrF, as the `sacrebleu` command computes them."""

from collections.abc import Sequence
from typing import NamedTuple

from sacrebleu.metrics import BLEU, CHRF

from purefit.errors import DataError
from purefit.translation.config import Tokenize


class Score(NamedTuple):
    value: float  # 0 to 100
    signature: str  # the settings behind it, to be cited with it


def score(
    hypotheses: Sequence[str], references: Sequence[Sequence[str]], *, tokenize: Tokenize = "13a"
) -> dict[str, Score]:
    """BLEU and chrF of plain text. Each item of `references` has one sentence for each hypothesis.

    `tokenize` is sacreBLEU's: "none" for text that is tokenised already, "zh" or "char" for unspaced scripts.
    """
    lengths = [len(reference) for reference in references]
    if not hypotheses or set(lengths) != {len(hypotheses)}:
        raise DataError(f"cannot score {len(hypotheses)} sentences against references of {lengths} sentences")
    return {
        name: Score(metric.corpus_score(hypotheses, references).score, str(metric.get_signature()))
        for name, metric in {
            "BLEU": BLEU(tokenize=tokenize, force=tokenize == "none"),
            "chrF": CHRF(),
        }.items()
    }


def bleu(hypotheses: Sequence[str], references: Sequence[str], tokenize: Tokenize = "13a") -> float:
    """BLEU alone, against one reference."""
    return BLEU(tokenize=tokenize, force=True).corpus_score(hypotheses, [references]).score
