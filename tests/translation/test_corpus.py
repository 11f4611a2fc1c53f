import gzip

import pytest

from purefit.errors import DataError
from purefit.translation import corpus

CLEAN = "Ein Hund\n\nläuft\n"


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("crlf", CLEAN.replace("\n", "\r\n").encode()),
        ("bom", CLEAN.encode("utf-8-sig")),
        ("unended", CLEAN[:-1].encode()),
        ("packed.gz", gzip.compress(CLEAN.encode(), mtime=0)),
    ],
)
def test_files_as_people_save_them_read_like_the_clean_one(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert corpus.read_lines(tmp_path / name) == ["Ein Hund", "", "läuft"]


def test_only_a_line_feed_ends_a_sentence(tmp_path):
    (tmp_path / "odd").write_bytes("a\rb\x85c\u2028d\fe\nf\n".encode())
    assert len(corpus.read_lines(tmp_path / "odd")) == 2


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("latin", CLEAN.encode("latin-1"), "latin, line 3, is not UTF-8"),
        ("wide", CLEAN.encode("utf-16"), "wide, line 1, is not UTF-8"),
        ("wide", CLEAN.encode("utf-16-le"), "wide, line 1, .* UTF-8"),
        ("mac", CLEAN.replace("\n", "\r").encode(), "mac has carriage returns and no line feed"),
        ("cut.gz", gzip.compress(CLEAN.encode(), mtime=0)[:-9], r"cannot read .*cut\.gz"),
        ("empty", b"", "empty is empty"),
    ],
)
def test_what_cannot_be_read_is_refused_with_its_place(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(DataError, match=message):
        corpus.read_parallel([tmp_path / name])


def test_files_of_different_lengths_are_refused_with_names_and_counts(tmp_path):
    (tmp_path / "en").write_text("a\nb\n")
    (tmp_path / "de").write_text("a\n")
    with pytest.raises(DataError, match=r"en has 2, .*de has 1"):
        corpus.read_parallel([tmp_path / "en", tmp_path / "de"])


def test_real_files_with_odd_line_breaks_stay_aligned(corpora):
    sources, _ = corpus.read_parallel([corpora / "news/train.en", corpora / "news/train.de"])
    assert len(sources) == 54_735
