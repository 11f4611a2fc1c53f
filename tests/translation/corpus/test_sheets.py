"""Tables as people keep them: quotes, headers, titles and Tatoeba's columns. All advice is followed."""

import csv
import gzip
import io
import os
import tracemalloc
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from purefit.errors import ConfigError, DataError
from purefit.translation import Corpus

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

PAIRS = [("Yes, it rains.", "Ja, es regnet."), ("A dog runs.", "Ein Hund läuft."), ("Go now.", "Geh, bitte.")]


def table(path, rows, separator="\t"):
    path.write_text("".join(separator.join(row) + "\n" for row in rows), "utf-8")
    return path


def quoted(rows, marks):
    def cell(text):
        return '"' + text.replace('"', '""') + '"' if any(mark in text for mark in marks + '"') else text

    return [tuple(map(cell, row)) for row in rows]


@pytest.mark.parametrize("header", [[], [("en", "de")]])
@pytest.mark.parametrize("marks", [",", ",;", ",; ", "."], ids=["comma", "semicolon", "space", "every cell"])
def test_a_spreadsheets_quotes_are_refused_and_each_remedy_works(tmp_path, marks, header):
    path = table(tmp_path / "a.tsv", header + quoted(PAIRS, marks))
    with pytest.raises(DataError, match=rf"line {len(header) + 1}, .*--spreadsheet.*\.csv.*--literal-quotes"):
        list(Corpus(path))
    assert list(Corpus(path, spreadsheet=True)) == PAIRS
    assert list(Corpus(path, literal_quotes=True)) == quoted(PAIRS, marks)
    assert list(Corpus(path.rename(tmp_path / "a.csv"))) == PAIRS


def test_quotes_are_found_far_down_and_after_an_edit(tmp_path):
    rows = [PAIRS[1]] * 5000 + quoted(PAIRS, ",") * 2 + [("Added, by hand.", "Von Hand.")]
    with pytest.raises(DataError, match="first in line 5001"):
        list(Corpus(table(tmp_path / "a.tsv", rows)))


def test_quotes_cannot_be_both_removed_and_kept(tmp_path):
    with pytest.raises(ConfigError, match="only one"):
        Corpus(tmp_path / "a.tsv", spreadsheet=True, literal_quotes=True)


CELL = st.text('ab ,;"', max_size=6).map(lambda text: f"x{text}y.")


@given(st.lists(st.tuples(CELL, CELL), min_size=1, max_size=5), st.sampled_from(["", ",", ",;", "."]))
def test_no_spreadsheets_quotes_reach_the_text(tmp_path_factory, rows, marks):
    path = table(tmp_path_factory.mktemp("sheet") / "a.tsv", saved := quoted(rows, marks))
    assert list(Corpus(path, spreadsheet=True)) == rows
    if saved == rows:
        assert list(Corpus(path)) == rows
    else:
        with pytest.raises(DataError, match="--spreadsheet"):
            list(Corpus(path))


@pytest.mark.parametrize(
    "rows",
    [
        [('"Come in, please."', '"Herein, bitte."'), *PAIRS],
        [('"Come in."', '"Herein."'), PAIRS[1]],
        [('"Come in," she said.', '"Herein", sagte sie.'), ('"Yes, now."', '"Ja, jetzt."')],
        [('"It opens here.', '"Hier beginnt es.'), ('It ends here."', 'Hier endet es."')],
    ],
)
def test_quoted_speech_stays_text(tmp_path, rows):
    assert list(Corpus(table(tmp_path / "a.tsv", rows))) == rows


@pytest.mark.parametrize("name", ["news/newstest2013", "news/newstest2014", "multi30k/val"])
def test_the_speech_of_published_corpora_stays_text(corpora, tmp_path, name):
    pairs = list(Corpus([corpora / f"{name}.en", corpora / f"{name}.de"]))
    for rows in (pairs, *(pairs[start : start + 20] for start in range(0, len(pairs), 20))):
        assert list(Corpus(table(tmp_path / "a.tsv", rows))) == rows
    with pytest.raises(DataError, match="--spreadsheet"):
        list(Corpus(table(tmp_path / "a.tsv", quoted(pairs, ","))))


@pytest.mark.parametrize(("name", "separator"), [("a.tsv", "\t"), ("a.csv", ";"), ("a.csv", ",")])
@pytest.mark.parametrize("closer", [('end."', "Ende."), ("end.", 'Ende."')])
def test_an_open_quote_swallows_no_pairs(tmp_path, name, separator, closer):
    rows = [PAIRS[1], ('"Start.', "Anfang."), PAIRS[1], closer, PAIRS[1]]
    with pytest.raises(DataError, match=r"lines 2 to 4, .*\.tsv with tabs, --literal-quotes"):
        list(Corpus(table(tmp_path / name, rows, separator), spreadsheet=True))
    assert list(Corpus(table(tmp_path / "b.tsv", rows), literal_quotes=True)) == rows


@pytest.mark.parametrize(
    "header",
    [
        ("Target language", "Source language"),
        ("target_text", "source_text"),
        ("targetSentence", "sourceSentence"),
        ("TGT lang:", "SRC lang:"),
        ("Translation", "Original"),
        ("Zielsprache", "Ausgangssprache"),
        ("Langue cible", "Langue source"),
        ("译文", "原文"),
    ],
)
@pytest.mark.parametrize(("name", "separator"), [("a.tsv", "\t"), ("a.csv", ";")])
def test_a_header_that_names_the_sides_gives_the_direction(tmp_path, header, name, separator):
    assert list(Corpus(table(tmp_path / name, [header, *(x[::-1] for x in PAIRS)], separator))) == PAIRS


@pytest.mark.parametrize(
    "header",
    [
        ("Target (German)", "Source (English)"),
        ("German translation", "English original"),
        ("Our German version", "English master"),
        ("Reviewed target", "Final source"),
        ("text_de", "text_en"),
        ("Deutscher Text (DE)", "English text (EN)"),
        ("Language 2", "Language 1"),
        ("Column1", "Column2"),
        ("Back", "Front"),
        ("中文", "英文"),
    ],
)
def test_any_other_header_is_refused_until_it_is_named(tmp_path, header):
    rows = [x[::-1] for x in PAIRS]
    with pytest.raises(DataError, match=r"line 1, looks like the header.*--languages.*to the end"):
        list(Corpus(path := table(tmp_path / "a.csv", [header, *rows], ";")))
    assert list(Corpus(path, header[::-1])) == PAIRS
    assert list(Corpus(table(path, [*rows, header], ";"))) == [*rows, header]


@pytest.mark.parametrize(
    "pair",
    [
        ("Open source", "Quelloffen"),
        ("The target is near", "Das Ziel ist nah"),
        ("German lessons", "Cours d'allemand"),
        ("English is easy.", "Englisch ist leicht."),
        ("cat", "Katze"),
        ("in the text", "im Text"),
    ],
)
def test_a_pair_that_only_has_a_headers_word_stays(tmp_path, pair):
    assert list(Corpus(table(tmp_path / "a.tsv", [pair, *PAIRS]))) == [pair, *PAIRS]


@pytest.mark.parametrize("title", [[("Phrases",)], [("Phrases, 2024", "")], [("", "Phrases"), ("", "")]])
@pytest.mark.parametrize(("name", "separator"), [("a.tsv", "\t"), ("a.csv", ";")])
def test_a_title_without_a_header_is_skipped_aloud(tmp_path, title, name, separator):
    with pytest.warns(UserWarning, match="line 1, .* title: 'Phrases"):
        assert list(Corpus(table(tmp_path / name, title + PAIRS, separator))) == PAIRS


@pytest.mark.parametrize(
    "title", ["Phrases;May 2024\n;\n", "Phrases; a first draft\n", "Exported:;May 2024\n"]
)
def test_a_title_of_two_cells_is_refused(tmp_path, title):
    text = table(path := tmp_path / "a.csv", PAIRS, ";").read_text("utf-8")
    path.write_text(title + text, "utf-8")
    with pytest.raises(DataError, match=r"line 1, could be a title or a pair.*move it to the end"):
        list(Corpus(path))
    path.write_text(text + title, "utf-8")
    assert list(Corpus(path))[:4] == [*PAIRS, tuple(title.splitlines()[0].split(";"))]


def test_a_title_of_two_cells_hides_no_header(tmp_path):
    rows = [("Phrases", "May 2024"), ("German", "English"), *(x[::-1] for x in PAIRS)]
    with pytest.raises(DataError, match=r"line 2, .*remove the rows above"):
        list(Corpus(table(tmp_path / "a.tsv", rows)))
    assert list(Corpus(table(tmp_path / "a.tsv", rows[1:]), ("English", "German"))) == PAIRS


def test_a_title_does_not_decide_the_separator(tmp_path):
    text = "Phrases, 2024\nYes, sir;Ja\nNo;Nein, danke\n"
    (path := tmp_path / "a.csv").write_text(text)
    with pytest.raises(DataError, match="first line 'sep=;' or 'sep=,'"):
        list(Corpus(path))
    path.write_text("sep=;\n" + text)
    with pytest.warns(UserWarning, match="title"):
        assert list(Corpus(path)) == [("Yes, sir", "Ja"), ("No", "Nein, danke")]


CREDIT = "CC-BY 2.0 (France) Attribution: tatoeba.org #1 (ann) & #2 (bo)"
TATOEBA = {
    "credited": [(*pair, CREDIT) for pair in PAIRS],
    "with a further column": [(*pair, CREDIT, "") for pair in PAIRS],
    "bare": PAIRS,
    "numbered": [("12", en, "345", de) for en, de in PAIRS],
}


@pytest.mark.parametrize("spreadsheet", [False, True])
@pytest.mark.parametrize("name", ["deu.txt", "deu.tsv", "deu"])
@pytest.mark.parametrize("form", TATOEBA)
def test_tatoebas_pairs_are_read(tmp_path, form, name, spreadsheet):
    assert list(Corpus(table(tmp_path / name, TATOEBA[form]), spreadsheet=spreadsheet)) == PAIRS


def test_an_attribution_is_no_header_and_no_translation(tmp_path):
    path = table(tmp_path / "a.txt", [("English", "German", "Attribution"), *TATOEBA["credited"]])
    with pytest.raises(DataError, match=r"looks like the header.*--languages"):
        list(Corpus(path))
    assert list(Corpus(path, ("English", "German"))) == PAIRS
    with pytest.raises(DataError, match="an attribution and one sentence"):
        list(Corpus(table(path, [row[1:] for row in TATOEBA["credited"]])))


def test_columns_that_hold_the_languages_names_are_not_the_text(tmp_path):
    header = ("Source language", "Target language", "Target text", "Source text")
    assert list(Corpus(table(tmp_path / "a.tsv", [header, *(("en", "de", y, x) for x, y in PAIRS)]))) == PAIRS


def test_two_tables_are_never_source_and_target(tmp_path):
    assert list(Corpus([table(tmp_path / x, TATOEBA["credited"]) for x in ("a.txt", "b.txt")])) == PAIRS * 2
    paths = [table(tmp_path / x, PAIRS) for x in ("a.txt", "b.txt")]
    with pytest.raises(DataError, match=r"a\.txt has a tab in most lines.*alone.*\.tsv.*spaces"):
        list(Corpus(paths))
    assert list(Corpus([path.rename(path.with_suffix(".tsv")) for path in paths])) == PAIRS * 2
    assert len(list(Corpus([table(path, PAIRS, " ") for path in paths]))) == 3


def test_an_unknown_third_column_needs_a_header(tmp_path):
    rows = [("news", *pair) for pair in PAIRS]
    with pytest.raises(DataError, match=r"line 1, has 3 columns.*add a header.*'en' and 'de'"):
        list(Corpus(table(tmp_path / "a.txt", rows)))
    assert list(Corpus(table(tmp_path / "a.txt", [("topic", "en", "de"), *rows]))) == PAIRS


def test_the_advice_for_a_file_without_tabs_works(tmp_path):
    with pytest.raises(DataError, match="semicolons between them, pass --spreadsheet"):
        list(Corpus(path := table(tmp_path / "a.txt", PAIRS, ";")))
    assert list(Corpus(path, spreadsheet=True)) == PAIRS
    with pytest.raises(DataError, match=r"in a \.csv file by commas or semicolons") as caught:
        list(Corpus(path := path.rename(tmp_path / "a.tsv")))
    assert "pass --spreadsheet" not in str(caught.value)
    assert list(Corpus(path.rename(tmp_path / "a.csv"))) == PAIRS


def test_an_archive_is_refused(tmp_path):
    with pytest.raises(DataError, match="unpack it"):
        Corpus(tmp_path / "deu-eng.zip")


@pytest.mark.skipif(not Path("/dev/fd").is_dir(), reason="needs paths for pipes")
def test_a_sheet_in_a_pipe_loses_no_rows():
    csv.writer(text := io.StringIO()).writerows(PAIRS * 400)
    out, into = os.pipe()
    with os.fdopen(out, "rb"):
        with os.fdopen(into, "wb") as file:
            file.write(text.getvalue().encode())
        assert list(Corpus(f"/dev/fd/{out}", spreadsheet=True)) == PAIRS * 400


LONG = {
    "a.txt": "a\n{}\n",
    "a.tsv": "a.\tb.\nc.\t{}\n",
    "a.csv": "a.,b.\nc.,{}\n",
    "a.jsonl": '{{"en": "a", "de": "b"}}\n{{"en": "c", "de": "{}"}}\n',
    "a.sgm": '<refset><seg id="1">a</seg>\n<seg id="2">{}</seg></refset>',
    "a.xml": '<mteval><seg id="1">a</seg>\n<seg id="2">{}</seg></mteval>',
    "a.tmx": '<tmx><body>\n<tu><tuv lang="en"><seg>c</seg></tuv>'
    '<tuv lang="de"><seg>{}</seg></tuv></tu></body></tmx>',
    "attribute.xml": '<mteval><seg id="1">a</seg>\n<seg id="2" note="{0}">{0}</seg></mteval>',
}


@pytest.mark.parametrize("name", LONG)
def test_a_line_past_the_limit_is_refused_without_being_read(tmp_path, name):
    path = tmp_path / f"{name}.gz"
    corpus = Corpus([path] * (2 if name.endswith(("txt", "sgm", "xml")) else 1))
    path.write_bytes(gzip.compress(LONG[name].format("猫" * 99_900).encode()))
    assert list(corpus)[-1][1] == "猫" * 99_900
    for size in (100_001, 3_000_000):
        path.write_bytes(gzip.compress(LONG[name].format("猫" * size).encode(), 1))
        tracemalloc.start()
        with pytest.raises(DataError, match=r"line 2, .*limit of 100,000 characters"):
            list(corpus)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 4_000_000


def test_a_quote_that_never_closes_stops_at_the_limit(tmp_path):
    (tmp_path / "a.csv").write_text('a.;b.\n"c;d\n' + "more;mehr\n" * 20_000)
    with pytest.raises(DataError, match="line 2, opens a quote"):
        list(Corpus(tmp_path / "a.csv"))


def test_joined_tables_keep_their_headers_out_and_their_directions(tmp_path):
    rows = [("en", "de"), *PAIRS, ("en", "de"), *PAIRS, ("de", "en"), *(pair[::-1] for pair in PAIRS)]
    assert list(Corpus([table(tmp_path / "joined.tsv", rows)])) == PAIRS * 3


def test_a_header_may_spell_out_the_languages(tmp_path):
    rows = [("German", "English"), *(pair[::-1] for pair in PAIRS)]
    assert list(Corpus([table(tmp_path / "named.tsv", rows)])) == PAIRS
