import pytest

from purefit.errors import DataError
from purefit.translation import corpus, score


def test_the_published_wmt22_scores(corpora):
    names = ("hyp.OpenNMT.de", "ref.A.de", "ref.B.de")
    hypotheses, *references = [list(corpus.lines(corpora / "wmt22" / name)) for name in names]
    one, both = score(hypotheses, references[:1]), score(hypotheses, references)
    found = [one["BLEU"].value, both["BLEU"].value, one["chrF"].value]
    assert found == pytest.approx([35.6851, 48.3994, 62.1349], abs=1e-4)
    assert both["BLEU"].signature.startswith("nrefs:2|case:mixed|eff:no|tok:13a")


def test_references_of_another_length_are_refused():
    with pytest.raises(DataError, match=r"2 sentences against references of \[1\]"):
        score(["a", "b"], [["a"]])
