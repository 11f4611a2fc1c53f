import json
import subprocess
import sys

import pytest

from purefit.errors import ConfigError, DataError, WrongTypeError
from purefit.translation import score
from purefit.translation.corpus import reading


def test_the_published_wmt22_scores(corpora):
    names = ("hyp.OpenNMT.de", "ref.A.de", "ref.B.de")
    hypotheses, *references = [list(reading.lines(corpora / "wmt22" / name)) for name in names]
    one, both = score(hypotheses, references[:1]), score(hypotheses, references)
    found = [one["BLEU"].value, both["BLEU"].value, one["chrF"].value]
    assert found == pytest.approx([35.6851, 48.3994, 62.1349], abs=1e-4)
    assert both["BLEU"].signature.startswith("nrefs:2|case:mixed|eff:no|tok:13a")


def test_references_of_another_length_are_refused():
    with pytest.raises(DataError, match=r"2 sentences against references of \[1\]"):
        score(["a", "b"], [["a"]])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("text", "tokenizer"),
    [
        ("狗在公园里跑。", "zh"),
        ("請打開 Microsoft Word 的設定。", "zh"),
        ("犬が公園を走っている。", "char"),
        ("iPhoneのカメラで撮る", "char"),
        ("สุนัขวิ่งในสวน", "char"),
        ("ໝາແລ່ນໃນສວນ", "char"),
        ("ឆ្កែរត់ក្នុងសួន", "char"),
        ("ခွေးပြေးနေသည်။", "char"),
        ("ཁྱི་རྒྱུག་གི་འདུག", "char"),
        ("개가 공원에서 뛰고 있다.", "13a"),
        ("大韓民國의 개가 공원에서 뛴다.", "13a"),
        ("Er schrieb 你好 an die Wand.", "13a"),
        ("Собака бежит по парку.", "13a"),
        ("कुत्ता पार्क में दौड़ता है", "13a"),
    ],
)
def test_a_perfect_translation_scores_100_in_any_script(text, tokenizer):
    found = score([text], [[text]])["BLEU"]
    assert found.value == pytest.approx(100) and f"|tok:{tokenizer}|" in found.signature


@pytest.mark.parametrize(("chinese", "tokenizer"), [(1, "13a"), (10, "zh")])
def test_a_stray_sentence_does_not_decide_the_tokenizer(chinese, tokenizer):
    texts = ["A dog runs in the park."] * 10 + ["狗在公园里跑。"] * chinese
    assert f"|tok:{tokenizer}|" in score(texts, [texts])["BLEU"].signature


@pytest.mark.parametrize(
    ("hypothesis", "reference"),
    [("狗在公园里走。", "狗在公园里跑。"), ("犬が公園を歩く。", "犬が公園を走る。")],
)
def test_the_sacrebleu_command_agrees_given_the_signature(tmp_path, hypothesis, reference):
    (tmp_path / "reference").write_text(reference + "\n", "utf-8")
    found = score([hypothesis], [[reference]])["BLEU"]
    tokenizer = dict(part.split(":") for part in found.signature.split("|"))["tok"]
    command = [sys.executable, "-m", "sacrebleu", tmp_path / "reference", "-tok", tokenizer, "--width", "4"]
    expected = json.loads(subprocess.check_output(command, input=hypothesis.encode()))
    assert (round(found.value, 4), found.signature) == (expected["score"], expected["signature"])
    assert 20 < found.value < 100


@pytest.mark.parametrize(
    ("text", "tokenize", "advice"),
    [
        ("Hallo!", "auto", "go by chrF"),
        ("你好", "auto", "go by chrF"),
        ("狗在公园里跑。", "13a", "tokenize to zh"),
    ],
)
def test_a_perfect_translation_that_scores_0_is_explained(text, tokenize, advice):
    with pytest.warns(UserWarning, match=f"runs of 4 tokens.*{advice}"):
        found = score([text], [[text]], tokenize=tokenize)
    assert (found["BLEU"].value, found["chrF"].value) == (0, 100)


def test_wrong_arguments_are_refused():
    with pytest.raises(WrongTypeError, match="list of lists"):
        score(["a", "b"], ["ab", "cd"])
    with pytest.raises(ConfigError, match="not 'ja-mecab'"):
        score(["a"], [["a"]], tokenize="ja-mecab")
