import gzip
import json
import os
import time

import pytest

from purefit.errors import DataError
from purefit.translation import Corpus, Tokenizer
from purefit.translation.corpus import cache, checksums

TEXT = "a dog\tein Hund\n\tleer\n" + "long " * 30 + "\tlang\nruns\tläuft\n"
TOKENIZER = Tokenizer.train(TEXT.split(), 300)


@pytest.fixture
def encodings(monkeypatch):
    calls, encode = [], Tokenizer.encode
    monkeypatch.setattr(Tokenizer, "encode", lambda self, texts: calls.append(1) or encode(self, texts))
    return calls


def tokenised(folder, content=None, tokenizer=TOKENIZER, name="corpus.tsv", **options):
    if content is not None:
        (folder / name).write_bytes(content)
    return cache.CorpusCache(Corpus([folder / name], **options), folder / "cache").pairs(tokenizer, 16)


def test_it_holds_the_usable_pairs_and_counts_the_others(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "_PAIRS_AT_ONCE", 3)
    pairs = tokenised(tmp_path, TEXT.encode())
    assert [TOKENIZER.decode(pair) for pair in pairs] == [["a dog", "ein Hund"], ["runs", "läuft"]]
    assert pairs.dropped == {"with a blank side": 1, "longer than max_length (16 tokens)": 1}


def test_it_tokenises_again_only_after_a_change_or_damage(tmp_path, encodings):
    first = tokenised(tmp_path, TEXT.encode())
    assert list(tokenised(tmp_path)) == list(first) and len(encodings) == 1

    [tokens] = tmp_path.glob("cache/*/tokens.bin")
    expected = list(first)
    tokens.write_bytes(bytes(tokens.stat().st_size))
    assert list(tokenised(tmp_path)) == expected and len(encodings) == 2

    before = (tmp_path / "corpus.tsv").stat()
    (tmp_path / "corpus.tsv").write_bytes(TEXT.replace("dog", "god").encode())
    os.utime(tmp_path / "corpus.tsv", ns=(before.st_atime_ns, before.st_mtime_ns))  # the same size and time
    assert TOKENIZER.decode(tokenised(tmp_path)[0])[0] == "a god"

    other = Tokenizer.train(["x"], 300)
    assert other.decode(tokenised(tmp_path, tokenizer=other)[1]) == ["runs", "läuft"]


@pytest.fixture
def hashings(monkeypatch):
    """Every corpus counts as large, and each reading of one for its checksums is listed."""
    calls, original = [], Corpus.checksums
    monkeypatch.setattr(checksums, "_LEAST_BYTES", 0)
    monkeypatch.setattr(Corpus, "checksums", lambda self: calls.append(1) or original(self))
    return calls


def write_and_settle(path, text, times=None):
    """Write, and let the file system's clock move on."""
    path.write_text(text, "utf-8")
    if times:
        os.utime(path, ns=times)
    time.sleep(0.15 if path.stat().st_ctime_ns % 10**9 else 3.1)


def test_a_large_corpus_is_hashed_again_only_once_it_is_touched(tmp_path, hashings, encodings):
    write_and_settle(path := tmp_path / "corpus.tsv", TEXT)
    expected = list(tokenised(tmp_path))
    assert list(tokenised(tmp_path)) == expected and len(hashings) == 1

    [note] = tmp_path.glob("cache/*.sums")
    whole = note.read_text()
    for damaged in (whole[:-9], whole[:5] + "x" + whole[6:], "7"):
        note.write_text(damaged)
        assert list(tokenised(tmp_path)) == expected and note.read_text() == whole
    assert (len(hashings), len(encodings)) == (4, 1)

    before = path.stat()
    write_and_settle(path, TEXT.replace("dog", "god"), (before.st_atime_ns, before.st_mtime_ns))
    assert TOKENIZER.decode(tokenised(tmp_path)[0])[0] == "a god"


def test_no_checksum_is_remembered_of_a_file_that_may_still_change(tmp_path, hashings, monkeypatch):
    write_and_settle(path := tmp_path / "corpus.tsv", TEXT)
    with monkeypatch.context() as patch:
        patch.setattr(time, "time_ns", lambda: path.stat().st_ctime_ns)
        tokenised(tmp_path)
    original = Corpus.checksums
    monkeypatch.setattr(Corpus, "checksums", lambda self: (original(self), write_and_settle(path, TEXT))[0])
    tokenised(tmp_path)
    assert not list(tmp_path.glob("cache/*.sums"))


def test_text_as_people_save_it_gives_the_same_tokens(tmp_path):
    messy = (
        TEXT.replace("\n", "\r\n").replace("ä", "a\u0308").replace("a dog", "a\x85dog").encode("utf-8-sig")
    )
    packed = tokenised(tmp_path, gzip.compress(messy), name="corpus.tsv.gz")
    assert packed.fingerprint == tokenised(tmp_path, TEXT.encode()).fingerprint


@pytest.mark.parametrize(("content", "message"), [(b"\tx\n", "no pair is left"), (b"a\tb\nc\n", "line 2")])
def test_a_corpus_that_is_refused_leaves_no_cache(tmp_path, content, message):
    with pytest.raises(DataError, match=message):
        tokenised(tmp_path, content)
    assert not list(tmp_path.glob("cache/*/"))


def test_a_damaged_layout_is_packed_again(tmp_path):
    pairs = tokenised(tmp_path, TEXT.encode())
    expected = pairs.layout(16, 64).items.tolist()
    [path] = tmp_path.glob("cache/*/rows-*")
    for damaged in (path.read_bytes()[:-9], path.read_bytes()[:-64] + bytes(64)):
        path.write_bytes(damaged)
        assert pairs.layout(16, 64).items.tolist() == expected and sorted(expected) == [0, 1]


def test_a_tokenizer_is_learnt_once(tmp_path, monkeypatch):
    (tmp_path / "corpus.tsv").write_text(TEXT, "utf-8")
    first = cache.CorpusCache(Corpus([tmp_path / "corpus.tsv"]), tmp_path).tokenizer(300)
    monkeypatch.delattr(Tokenizer, "train")
    assert (
        cache.CorpusCache(Corpus([tmp_path / "corpus.tsv"]), tmp_path).tokenizer(300).definition
        == first.definition
    )


def test_a_file_read_as_a_spreadsheet_has_a_cache_of_its_own(tmp_path):
    plain = tokenised(tmp_path, b'"a, b"\tc\n', literal_quotes=True)
    corpus = Corpus([tmp_path / "corpus.tsv"], spreadsheet=True)
    quoted = cache.CorpusCache(corpus, tmp_path / "cache").pairs(TOKENIZER, 16)
    assert [TOKENIZER.decode(pairs[0])[0] for pairs in (plain, quoted)] == ['"a, b"', "a, b"]
    with pytest.raises(DataError, match="--literal-quotes"):
        tokenised(tmp_path)


def cache_as_lines_of_text(corpus, folder, monkeypatch):
    """Fill the cache as 0.3.0 did, which took the lines as they stood and noted no version of its reading."""
    lines = [path.read_text("utf-8").splitlines() for path in corpus.paths]
    pairs = list(zip(*lines, strict=True)) if lines[1:] else [line.split("\t") for line in lines[0]]
    with monkeypatch.context() as patch:
        patch.setattr(Corpus, "__iter__", lambda self: iter(pairs))
        old = list(cache.CorpusCache(corpus, folder).pairs(TOKENIZER, 64))
    [summary] = folder.glob("*/summary.json")
    summary.write_text(
        json.dumps({k: v for k, v in json.loads(summary.read_text()).items() if k != "reading"})
    )
    return old


def test_tokens_of_an_older_reading_are_not_served(tmp_path, monkeypatch):
    (tmp_path / "en").write_text('<seg id="1">a dog</seg>\n')
    (tmp_path / "de").write_text('<seg id="1">ein Hund</seg>\n')
    corpus = Corpus([tmp_path / "en", tmp_path / "de"])
    assert "<seg" in TOKENIZER.decode(cache_as_lines_of_text(corpus, tmp_path / "a", monkeypatch)[0])[0]
    [pair] = cache.CorpusCache(corpus, tmp_path / "a").pairs(TOKENIZER, 64)
    assert TOKENIZER.decode(pair) == ["a dog", "ein Hund"]

    (tmp_path / "quoted.tsv").write_text('"a, b"\tc\n')
    cache_as_lines_of_text(corpus := Corpus(tmp_path / "quoted.tsv"), tmp_path / "b", monkeypatch)
    with pytest.raises(DataError, match="--spreadsheet"):
        cache.CorpusCache(corpus, tmp_path / "b").pairs(TOKENIZER, 64)


def test_older_tokens_that_are_still_right_are_checked_once_and_kept(tmp_path, monkeypatch, encodings):
    (tmp_path / "corpus.tsv").write_text(TEXT, "utf-8")
    old = cache_as_lines_of_text(corpus := Corpus(tmp_path / "corpus.tsv"), tmp_path / "cache", monkeypatch)
    monkeypatch.delattr(cache, "_write")
    for _ in range(2):
        assert list(cache.CorpusCache(corpus, tmp_path / "cache").pairs(TOKENIZER, 64)) == old
        assert len(encodings) == 2
