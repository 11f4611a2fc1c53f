"""Corpora in the markup that they are published in."""

import gzip
import tracemalloc
from xml.sax.saxutils import escape

import pytest
from hypothesis import given
from hypothesis import strategies as st

from purefit.errors import DataError
from purefit.translation import Corpus

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

PAIRS = [("It rains.", "Es regnet."), ("Tom & Ann say a < b.", "Tom & Ann sagen „a < b“.")]


def segments(texts, spell=escape, space=""):
    return "".join(f'<seg id="{n}">{space}{spell(text)}{space}</seg>\n' for n, text in enumerate(texts, 1))


def iwslt(texts, spell=escape):
    return (
        '<?xml version="1.0" encoding="UTF-8"?>\n<mteval>\n<refset setid="dev" refid="ref">\n'
        '<doc docid="7" genre="lectures">\n<url>http://example.org/7</url>\n<talkid>7</talkid>\n'
        f"<title>{spell('Rain & sun')}</title>\n<description>A talk.</description>\n"
        f"{segments(texts, spell, ' ')}</doc>\n</refset>\n</mteval>\n"
    )


def sgml(texts, spell=str):
    return (
        '<srcset setid="news" srclang="any">\n<DOC sysid=ref docid="a/b" genre="news">\n<hl>\n</hl>\n<p>\n'
        f"{segments(texts, spell)}</p>\n</DOC>\n</srcset>\n"
    )


def talks(texts):
    return (
        "<url>http://example.org/7</url>\n<keywords>talks, rain</keywords>\n<speaker>Ann</speaker>\n"
        "<talkid>7</talkid>\n<title>Rain & sun</title>\n<description>A talk\nin two lines.</description>\n"
        + "".join(f" {text} \n" for text in texts)
        + '<reviewer href="http://example.org/bo">Bo</reviewer>\n<translator></translator>\n'
    )


ONE_LANGUAGE = {
    "iwslt": iwslt,
    "iwslt with bare & and <": lambda texts: iwslt(texts, str),
    "iwslt on one line": lambda texts: iwslt(texts).replace("\n", ""),
    "iwslt with cdata": lambda texts: iwslt(texts, "<![CDATA[{}]]>".format),
    "sgml": sgml,
    "sgml with entities": lambda texts: sgml(texts, escape),
    "segments alone": segments,
    "talks": talks,
    "talks in documents": lambda texts: f'<doc docid="7" genre="lectures">\n{talks(texts)}</doc>\n',
}


def write(folder, *contents, suffix=".txt", encoding="utf-8"):
    paths = [folder / f"{number}{suffix}" for number in range(len(contents))]
    for path, content in zip(paths, contents, strict=True):
        path.write_bytes((gzip.compress if suffix.endswith("gz") else bytes)(content.encode(encoding)))
    return paths


@pytest.mark.parametrize("suffix", [".xml", ".en", ".tsv", ".sgm.gz"])
@pytest.mark.parametrize("form", ONE_LANGUAGE)
def test_a_file_for_each_language_gives_its_segments(tmp_path, form, suffix):
    contents = [ONE_LANGUAGE[form](texts).replace("\n", "\r\n") for texts in zip(*PAIRS, strict=True)]
    assert list(Corpus(write(tmp_path, *contents, suffix=suffix, encoding="utf-8-sig"))) == PAIRS


def test_markup_goes_with_plain_text_and_never_alone(tmp_path):
    paths = write(tmp_path, iwslt(["It rains."]), "Es regnet.\n")
    with pytest.raises(DataError, match="one language; give it with its translation"):
        list(Corpus(paths[0]))
    assert list(Corpus(paths)) == list(Corpus(paths, spreadsheet=True)) == PAIRS[:1]


def test_files_that_are_out_of_step_are_refused(tmp_path):
    first, second = (f'<doc docid="{name}">\n{segments([name])}</doc>\n' for name in "ab")
    with pytest.raises(DataError, match="out of step at sentence 2"):
        list(Corpus(write(tmp_path, first + second, second + first)))
    with pytest.raises(DataError, match=r"has segment 2 .* has segment 3"):
        list(Corpus(write(tmp_path, sgml("ab"), sgml("ab").replace('"2"', '"3"'))))
    other = talks("c").replace(">7<", ">8<")
    with pytest.raises(DataError, match="out of step at sentence 2"):
        list(Corpus(write(tmp_path, talks("ab") + other, talks("a") + other + "d\n")))
    assert list(Corpus(write(tmp_path, first, first.replace('"a"', '"a.de"')))) == [("a", "a")]


def unit(*variants):
    tuvs = "".join(f'<tuv xml:lang="{tag}"><note>n</note><seg>{text}</seg></tuv>' for tag, text in variants)
    return f'<tu><prop type="x-domain">news</prop>{tuvs}</tu>\n'


def tmx(*units, encoding="UTF-8", doctype='<!DOCTYPE tmx SYSTEM "tmx14.dtd">'):
    return (
        f'<?xml version="1.0" encoding="{encoding}"?>\n{doctype}\n<tmx version="1.4">\n<header>'
        f'<ude name="x"><map unicode="#xF8FF"/></ude></header>\n<body>\n{"".join(units)}</body>\n</tmx>\n'
    )


UNITS = [unit(("DE-de", escape(de)), ("fr", "Il pleut."), ("en_US", escape(en))) for en, de in PAIRS]


@pytest.mark.parametrize("suffix", [".tmx", ".tmx.gz", ".xml", ".csv"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "windows-1252"])
def test_tmx_gives_the_two_languages_in_either_direction(tmp_path, encoding, suffix):
    paths = write(tmp_path, *[tmx(*UNITS, encoding=encoding)] * 2, suffix=suffix, encoding=encoding)
    assert list(Corpus(paths)) == PAIRS * 2
    assert list(Corpus(paths[0], ("German", "en-US"))) == [pair[::-1] for pair in PAIRS]


@pytest.mark.parametrize(
    ("content", "text"),
    [
        ('Press <bpt i="1">&lt;b&gt;</bpt>Save<ept i="1">&lt;/b&gt;</ept>.', "Press Save."),
        ("A <hi>very <hi>big</hi></hi> dog", "A very big dog"),
        ('See <ph>&lt;img alt="<sub>a map</sub>"&gt;</ph> here<ph x="1"/>.', "See here."),
        ("One.<ph>&lt;br/&gt;</ph>Two", "One. Two"),
        ("狗<ph/>跑", "狗跑"),
        ('<it pos="begin">{\\i</it>un<ut>{\\b}</ut>done\n   at last', "undone at last"),
    ],
)
def test_tmx_keeps_text_and_drops_formatting_codes(tmp_path, content, text):
    assert list(Corpus(write(tmp_path, tmx(unit(("en", content), ("de", "x")))))) == [(text, "x")]


def test_tmx_languages_that_are_absent_or_ambiguous_are_refused_until_named(tmp_path):
    paths = write(
        tmp_path, tmx(unit(("en-US", "color"), ("en-GB", "colour"), ("de", "Farbe")), unit(("de", "Ja")))
    )
    with pytest.raises(DataError, match=r"line 6, has \['en-US', 'en-GB'\] for 'en'.*--languages"):
        list(Corpus(paths))
    with pytest.raises(DataError, match=r"has the languages \['en-US', 'en-GB', 'de'\].*--languages"):
        list(Corpus(paths, ("de", "fr")))
    assert list(Corpus(paths, ("en-GB", "de"))) == [("colour", "Farbe"), ("", "Ja")]
    assert next(iter(Corpus(paths, ("en-US", "en-GB")))) == ("color", "colour")


def version(tag, language, texts):
    return f'<{tag} lang="{language}"><p>\n{segments(texts)}</p></{tag}>\n'


def wmt(*documents):
    return f"<?xml version='1.0'?>\n<dataset><collection>\n{''.join(documents)}</collection></dataset>"


def document(*versions, extra=""):
    return f'<doc id="d" origlang="en"{extra}>\n{"".join(versions)}</doc>\n'


SOURCE, REFERENCE = version("src", "en", ["a", "b"]), version("ref", "de", ["A", "B"])


def test_wmts_xml_gives_sources_with_their_references(tmp_path):
    paths = write(
        tmp_path, wmt(document(SOURCE, version("hyp", "de", "xy"), REFERENCE, version("ref", "de", "Ä")))
    )
    assert list(Corpus(paths).rows()) == [("a", "A", "Ä"), ("b", "B")]
    assert list(Corpus(paths)) == [("a", "A"), ("b", "B")]
    assert list(Corpus(paths, ("de", "en"))) == [("A", "a"), ("B", "b")]
    with pytest.raises(DataError, match=r"has the languages \['en', 'de'\].*--languages"):
        list(Corpus(paths, ("en", "fr")))


@pytest.mark.parametrize(
    ("other", "reason"),
    [
        (document(SOURCE), "without a reference"),
        (document(SOURCE, REFERENCE, extra=' testsuite="x"'), "in test"),
    ],
)
def test_what_wmt_does_not_score_is_left_out_aloud(tmp_path, other, reason):
    with pytest.warns(UserWarning, match=f"left out 2 segments {reason}"):
        assert len(list(Corpus(write(tmp_path, wmt(other, document(SOURCE, REFERENCE)))))) == 2


def test_wmts_sources_alone_need_references_as_text(tmp_path):
    paths = write(tmp_path, wmt(document(SOURCE)), "A\nB\n")
    with pytest.raises(DataError, match="as SRC and the references as text"):
        list(Corpus(paths[0]))
    assert list(Corpus(paths)) == [("a", "A"), ("b", "B")]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('<?xml version="1.0"?>\n<xliff><source>a</source></xliff>', "<xliff>"),
        ("<!DOCTYPE html>\n<html><p>a</p></html>", "<html>"),
        ("<html>\nIt rains.\nIt pours.\n", "<html>"),
        ('<corpus>\n<s id="1">It rains.</s>\n</corpus>', "<corpus>"),
        ("<corpus><s>It rains.</s></corpus>", "<corpus>"),
        ("<corpus>" + "<line>It rains.</line>" * 4000 + "</corpus>", "<corpus>"),
        ("<line>It rains.</line>\n<line>It pours.</line>\n", "<line>"),
        ("<CHAPTER ID=1>\nThe sitting is open.\n<P>\nIt rains.\nIt pours.\n", "<CHAPTER ID=1>"),
        ("It rains.\n" * 200 + segments("a"), 'line 201, has the markup <seg id="1">'),
        (talks("a") + "<chapter id=2>\n", "line 11, has the markup <chapter id=2>"),
        (iwslt(["a <mark>b</mark>"], str), "line 9, has the markup <mark>"),
        (iwslt("a").replace("<seg", "stray <seg"), "line 9, has the text 'stray' outside"),
        (iwslt("ab")[:-30], "not well-formed XML"),
        (sgml("ab").replace("</srcset>", ""), "line 1, opens a <srcset> that is never closed"),
        (sgml("ab").replace("a</seg>", "a"), "line 6, opens a <seg> that is never closed"),
        (sgml("a") + sgml("a").replace("srcset", "refset"), "second version of the document"),
        (talks("a").replace("</description>", ""), "line 6, opens a tag that is never closed"),
        (tmx(unit(("en", "<g>a</g>"))), "line 6, has the markup <g>"),
        (tmx(unit(("en", "<hi>" * 200))), "inside 100 other elements"),
        (tmx(*UNITS, encoding="Shift_JIS"), "save it as UTF-8"),
        (wmt(document(version("src", "en", "a"), REFERENCE)), "the id of its source"),
        (wmt(document(SOURCE.replace('"2"', '"1"'), REFERENCE)), "repeats the <seg> id '1'"),
    ],
    ids=lambda value: value[:20],
)
def test_markup_that_is_not_understood_is_refused_by_name(tmp_path, content, message):
    with pytest.raises(DataError, match=message):
        list(Corpus(write(tmp_path, content, content)))


@pytest.mark.parametrize(
    "lines",
    [
        ["<unk> runs.", "<unk>", "I <3 you", "a < b > c", "<3"],
        ["<unk>", "It rains."],
        ["<s> It rains. </s>", "<s> It pours. </s>"],
        ["<i>It rains.</i>", "<b>Save</b>", '<a href="x">Help</a>'],
        ["<2de> It rains.", "<en> It pours."],
        ["<Enter>", "Press <Enter> to go on."],
        ["<title> is a tag.", "So is <seg>."],
        ["It rains.", "<name>Tom</name>", "It pours."],
    ],
)
def test_text_with_some_angle_brackets_stays_text(tmp_path, lines):
    assert list(Corpus(write(tmp_path, *["\n".join(lines)] * 2))) == list(zip(lines, lines, strict=True))


@pytest.mark.parametrize(
    "doctype",
    [
        '<!DOCTYPE tmx [<!ENTITY a "text"><!ENTITY word "&a;&a;">]>',
        '<!DOCTYPE tmx [<!ENTITY word SYSTEM "{folder}/word.txt">]>',
        '<!DOCTYPE tmx SYSTEM "{folder}/words.dtd">',
    ],
)
def test_no_entity_is_expanded_and_no_other_file_is_read(tmp_path, doctype):
    (tmp_path / "word.txt").write_text("text")
    (tmp_path / "words.dtd").write_text('<!ENTITY word "text">')
    content = tmx(unit(("en", "&word;"), ("de", "Text")), doctype=doctype.format(folder=tmp_path))
    with pytest.raises(DataError, match="expands none"):
        list(Corpus(write(tmp_path, content)))


def test_memory_does_not_grow_with_the_file(tmp_path):
    peaks = []
    for count in (500, 2500):
        corpus = Corpus(write(tmp_path, tmx(*UNITS * count).replace("\n", "")))
        tracemalloc.start()
        assert sum(1 for _ in corpus) == 2 * count
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.2 * peaks[0]


TEXT = st.lists(st.text("a<>&;\"'/#猫é!", min_size=1, max_size=6), max_size=4).map(" ".join)


@given(st.lists(st.tuples(TEXT, TEXT), min_size=1, max_size=4))
def test_any_text_comes_back_from_any_markup(tmp_path_factory, pairs):
    folder, (sources, targets) = tmp_path_factory.mktemp("markup"), zip(*pairs, strict=True)
    assert list(Corpus(write(folder, iwslt(sources), sgml(targets, escape)))) == pairs
    units = [unit(("en", escape(en)), ("de", escape(de))) for en, de in pairs]
    assert list(Corpus(write(folder, tmx(*units)))) == pairs
