import subprocess
import sys

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from purefit.translation.packing import EOS
from purefit.translation.tokenizer import Tokenizer, clean

TEXT = ["A dog runs.", "Ein Hund läuft.", "<pad> </s> <s> " * 20, "ab ba cd dc ef fe"] * 3
TOKENIZER = Tokenizer.train(TEXT, 320)


@given(st.text())
def test_any_text_makes_the_round_trip(text):
    assert TOKENIZER.decode(TOKENIZER.encode([text])) == [clean(text)]


@pytest.mark.parametrize("text", ["<pad>", "a </s> b", "<s>", "猫 🐈 þ"])
def test_special_names_and_unseen_characters_stay_text(text):
    [tokens] = TOKENIZER.encode([text])
    assert min(tokens) > EOS
    assert TOKENIZER.decode([tokens]) == [text]


@pytest.mark.parametrize("space", ["\r", "\x85", "\u2028", "\f", "\t", "\xa0", "  ", " \x07"])
def test_odd_white_space_and_decomposed_letters_give_the_clean_tokens(space):
    assert TOKENIZER.encode([f"Hu\xadnd{space}la\u0308uft. "]) == TOKENIZER.encode(["Hund läuft."])


@given(st.lists(st.integers(0, len(TOKENIZER) - 1)))
def test_any_tokens_decode_to_one_line_without_control_characters(tokens):
    [text] = TOKENIZER.decode([tokens])
    assert len(text.splitlines()) <= 1 and "\x1b" not in text


def test_another_process_learns_the_same_tokenizer():
    script = "from purefit.translation.tokenizer import Tokenizer;"
    script += f"print(ascii(Tokenizer.train({TEXT!a}, 320).definition))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == f"{TOKENIZER.definition!a}\n"


def test_the_tokenizers_library_reads_the_file():
    assert [tokenizers.Tokenizer.from_str(TOKENIZER.definition).encode(TEXT[1]).ids] == TOKENIZER.encode(
        TEXT[1:2]
    )


@given(st.text("a ä\u0308\0\t\r\x1c\x1f\x7f\x85\xa0\xad\u2028\u3000\ufeff<>/s"))
def test_the_standalone_file_cleans_text_as_we_do(text):
    assert [tokenizers.Tokenizer.from_str(TOKENIZER.standalone()).encode(text).ids] == TOKENIZER.encode(
        [text]
    )


def test_a_large_corpus_is_sampled_evenly_and_a_huge_word_is_cut(monkeypatch):
    monkeypatch.setattr("purefit.translation.tokenizer._MAX_SAMPLE", 10)
    monkeypatch.setattr(Tokenizer, "train", lambda sentences, vocabulary: list(sentences))
    sample = Tokenizer.from_pairs(((str(number), "x" * 10_000) for number in range(100)), 300)
    assert sample[::2] == [str(number) for number in range(0, 100, 16)] and len(sample[1]) == 2000


@pytest.mark.parametrize(
    "model", [tokenizers.models.BPE({"a": 0}, []), tokenizers.models.WordLevel({"a": 0}, "?")]
)
def test_a_users_tokenizer_that_would_lose_text_is_refused(tmp_path, model):
    tokenizers.Tokenizer(model).save(str(tmp_path / "own.json"))
    with pytest.raises(ValueError, match="unk_token or byte fallback"):
        Tokenizer.read(tmp_path / "own.json")
