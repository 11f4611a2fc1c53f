import io
import sys

import ctranslate2
import pytest
import sentencepiece

from purefit import cli, translation
from purefit.errors import DataError, MissingExtraError
from purefit.translation import Tokenizer, watching

PAIRS = [("a dog runs", "ein Hund läuft"), ("two cats sleep", "zwei Katzen schlafen")]
TEXTS = [*PAIRS[0], "", "</s> <unk> <pad>", "猫 runs", "ﬁne"]


def model_file(path, **options):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=(side for pair in PAIRS for side in pair),
        model_writer=(model := io.BytesIO()),
        **{"vocab_size": 40, "hard_vocab_limit": False, "minloglevel": 2, "num_threads": 1, **options},
    )
    path.write_bytes(model.getvalue())
    return path


@pytest.mark.parametrize(
    "options",
    [{}, {"model_type": "bpe", "byte_fallback": True, "vocab_size": 300}, {"pad_id": 0, "unk_id": 3}],
    ids=str,
)
def test_it_splits_and_joins_as_the_library_does(tmp_path, options):
    path = model_file(tmp_path / "own.model", **options)
    ours, theirs = Tokenizer(Tokenizer.read(path).definition), sentencepiece.SentencePieceProcessor(str(path))
    encoded, names = ours.encode(TEXTS), ours.names()
    expected = theirs.encode(TEXTS)
    assert [[names[token] for token in one] for one in encoded] == list(map(theirs.id_to_piece, expected))
    assert min(token for one in encoded for token in one) > 2 and len(set(names)) == len(ours)
    assert ours.decode([[1, *one, 2] for one in encoded]) == [
        " ".join(theirs.decode(one).split()) for one in expected
    ]
    assert ours.encode([]) == ours.decode([]) == [] and ours.decode([[], encoded[0]]) == ["", TEXTS[0]]


def test_a_run_keeps_the_model_and_exports_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(watching, "curves", lambda *_: [])
    (tmp_path / "pairs.tsv").write_text("".join(f"{a}\t{b}\n" for a, b in PAIRS), "utf-8")
    flags = "--width 16 --heads 2 --feed-forward 16 --encoder-layers 1 --decoder-layers 1 --dropout 0"
    flags += " --warmup-steps 5 --decay-steps 60 --learning-rate 0.03 --no-compile --precision fp32"
    own = model_file(tmp_path / "own.model")
    assert (
        cli.main(f"train --run-dir run --train pairs.tsv --tokenizer own.model --steps 1 {flags}".split())
        == 0
    )
    own.unlink()
    assert cli.main(["train", "--run-dir", "run", "--steps", "60"]) == 0
    assert translation.load("run").translate([PAIRS[0][0]]) == [PAIRS[0][1]]
    assert cli.main(["export", "run", "served"]) == 0
    pieces = sentencepiece.SentencePieceProcessor("served/sentencepiece.model")
    [result] = ctranslate2.Translator("served").translate_batch([pieces.encode(PAIRS[1][0], out_type=str)])
    assert pieces.decode(result.hypotheses[0]) == PAIRS[1][1]


def test_other_files_and_a_missing_library_are_named(tmp_path, monkeypatch):
    whole = model_file(tmp_path / "own.model").read_bytes()
    for name, content in [("a.model", b""), ("a.model", whole[:99]), ("a.spm", b"{}"), ("a.bin", whole)]:
        (tmp_path / name).write_bytes(content)
        with pytest.raises(DataError, match="SentencePiece model"):
            Tokenizer.read(tmp_path / name)
    monkeypatch.setitem(sys.modules, "sentencepiece", None)
    with pytest.raises(MissingExtraError, match="pip install sentencepiece"):
        Tokenizer.read(tmp_path / "own.model")
