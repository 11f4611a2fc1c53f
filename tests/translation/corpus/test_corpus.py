import csv
import gzip
import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from purefit.errors import DataError
from purefit.translation import Corpus
from purefit.translation.corpus import reading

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
    assert list(reading.lines(tmp_path / name)) == ["Ein Hund", "", "läuft"]


def test_only_a_line_feed_ends_a_sentence(tmp_path):
    (tmp_path / "odd").write_bytes("a\rb\x85c\u2028d\fe\nf\n".encode())
    assert len(list(reading.lines(tmp_path / "odd"))) == 2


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
        list(Corpus([tmp_path / name] * 2))


def test_files_of_different_lengths_are_refused_with_names_and_counts(tmp_path):
    (tmp_path / "en").write_text("a\nb\n")
    (tmp_path / "de").write_text("a\n")
    with pytest.raises(DataError, match=r"en has 2, .*de has 1"):
        list(Corpus([tmp_path / "en", tmp_path / "de"]))


def test_real_files_with_odd_line_breaks_stay_aligned(corpora):
    assert len(list(Corpus([corpora / "news/train.en", corpora / "news/train.de"]))) == 54_735


PAIRS = [('"Yes," he said', "« Oui », dit-il"), ("", ""), ("a\u2028b", '"')]


def json_lines(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\r\n" for record in records).encode()


def parquet(table):
    pq.write_table(pa.table(table), content := io.BytesIO())
    return content.getvalue()


RECORDS = [{"fr": target, "en": source} for source, target in PAIRS]
TABLES = {
    "plain.tsv": "".join(f"{source}\t{target}\n" for source, target in PAIRS).encode(),
    "header.TSV": ("FR\ten\r\n" + "\r\n".join(f"{target}\t{source}" for source, target in PAIRS)).encode(
        "utf-8-sig"
    ),
    "flat.jsonl": json_lines(RECORDS),
    "nested.jsonl.gz": gzip.compress(json_lines({"id": 1, "translation": record} for record in RECORDS)),
    "hub.parquet": parquet({"translation": [RECORDS[0], None, RECORDS[2]]}),
}


@pytest.mark.parametrize("name", TABLES)
def test_every_table_gives_the_same_pairs(tmp_path, name):
    (tmp_path / name).write_bytes(TABLES[name])
    assert list(Corpus([tmp_path / name] * 2, ("en", "fr"))) == PAIRS * 2


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.tsv", b"a\tb\nc\td\te\n", r"a\.tsv, line 2, has 3 columns"),
        ("a.tsv", b'"fr"\t"en"\n', r"header \['fr', 'en'\].*--languages"),
        ("a.tsv", b"a,b\n", "line 1, has 1 columns"),
        ("a.jsonl", TABLES["flat.jsonl"], r"line 1, has the keys \['fr', 'en'\].*--languages"),
        ("a.jsonl", b'{"en": "a", "de": "b"}\n{"en": "a",', "line 2, is not one JSON object"),
        ("a.jsonl", b'{"en": "a", "de": "\\ud800"}', "line 1, is not one JSON object of text"),
        ("a.jsonl", b'{"en": "a", "de": 0}', "line 1, has a sentence that is not a string"),
        ("a.parquet", TABLES["hub.parquet"], "row 1, has the keys"),
        ("a.parquet", TABLES["hub.parquet"][:-9], r"cannot read .*a\.parquet"),
        ("a.txt", b"a,b\n", "two text files"),
        ("a.tsv", b"FR\tEN\na\tb\n", "line 1, looks like the header"),
        ("a.tsv", b"FR-FR\tEN-US\na\tb\n", "line 1, looks like the header"),
        ("a.csv", b"Title,\nFrench,English\na,b\n", "line 2, looks like the header"),
        ("a.tsv", b"Theirs\tOurs\nde\ten\na\tb\n", "line 2, is a header, but line 1"),
        ("a.tsv", b"de\ten\nGerman\tEnglish\na\tb\n", "line 2, .*keep one header row"),
        ("a.csv", b"Yes, sir;Ja\n", "could be separated by ';' or ','"),
        ("a.csv", "a,b\n".encode("utf-16-le"), "line 1, has a NUL"),
        ("a.csv", b"en,de\n", "only a header"),
        ("a.xlsx", b"PK", "is a workbook"),
        ("a.json", b'[\n{"en": "a", "de": "b"}]', "is a JSON array"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_table_is_refused_with_its_place(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(DataError, match=message):
        list(Corpus([tmp_path / name]))


CELLS = [('"Yes," he said; twice', "« Oui »,\ndit-il"), ("", ""), ("a\tb", '"'), ("1,5", "é")]


def saved_by_a_spreadsheet(rows, separator="\t", encoding="utf-8-sig"):
    csv.writer(text := io.StringIO(newline=""), delimiter=separator).writerows(rows)
    return text.getvalue().encode(encoding)


@pytest.mark.parametrize("header", [False, True])
@pytest.mark.parametrize(
    ("name", "separator", "encoding"),
    [
        ("a.tsv", "\t", "utf-8"),
        ("a.txt", "\t", "utf-16"),
        ("a.csv", ",", "utf-8-sig"),
        ("a.gz", ";", "utf-8"),
    ],
)
def test_a_spreadsheet_gives_its_cells(tmp_path, name, separator, encoding, header):
    rows = [("Row", "French", "English"), *((7, fr, en) for en, fr in CELLS)] if header else CELLS
    content = saved_by_a_spreadsheet(rows, separator, encoding)
    (tmp_path / name).write_bytes(gzip.compress(content) if name == "a.gz" else content)
    found = list(Corpus([tmp_path / name] * 2, ("english", "french"), spreadsheet=True))
    assert found == [(en, fr.replace("\n", " ")) for en, fr in CELLS] * 2


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'a\t"b\nc"\n"d\te\nf\tg\n', "line 3, is not quoted as a spreadsheet quotes"),
        (b'a\t"b\nc"\nd\te\nf\tg\th\n', "line 4, has 3 columns"),
        (b"id\tEnglish\tFrench\n", "line 1, has 3 columns.*--languages"),
        ("a\té\n".encode("cp1252"), "neither UTF-8 nor UTF-16"),
        (b"", "is empty"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_spreadsheet_is_refused_with_its_place(tmp_path, content, message):
    (tmp_path / "a.tsv").write_bytes(content)
    with pytest.raises(DataError, match=message):
        list(Corpus([tmp_path / "a.tsv"], spreadsheet=True))


def test_a_spreadsheet_that_is_read_as_plain_tsv_points_to_the_flag(tmp_path):
    (path := tmp_path / "a.tsv").write_bytes(saved_by_a_spreadsheet([('a "b"', "c")]))
    with pytest.raises(DataError, match="--spreadsheet"):
        list(Corpus([path]))
    assert list(Corpus([path], literal_quotes=True)) == [('"a ""b"""', "c")]
    path.write_bytes(saved_by_a_spreadsheet([("a", "b\nc")]))
    with pytest.raises(DataError, match=r"line 2, .*--spreadsheet"):
        list(Corpus([path]))


@pytest.mark.parametrize("above", ["", "\n", "Title\n", "Title{0}\n{0}\n", "sep={0}\n"])
@pytest.mark.parametrize(("name", "separator"), [("a.tsv", "\t"), ("a.csv", ";")])
def test_a_header_is_found_below_titles(tmp_path, above, name, separator):
    (tmp_path / name).write_text((above + "de{0}en\nJa, gut{0}Yes\n").format(separator))
    assert list(Corpus(tmp_path / name)) == [("Yes", "Ja, gut")]
    assert list(Corpus([tmp_path / name] * 2)) == [("Yes", "Ja, gut")] * 2


@pytest.mark.parametrize("pair", [("Hi", "Hi"), ("OK", "OK"), ("No", "Ne"), ("Go", "Va")])
def test_a_short_first_pair_is_no_header(tmp_path, pair):
    (tmp_path / "a.tsv").write_text("\t".join(pair))
    assert list(Corpus(str(tmp_path / "a.tsv"))) == [pair]
