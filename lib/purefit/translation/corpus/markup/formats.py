"""What the segments of each published format mean."""

import functools
import itertools
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from purefit.errors import DataError
from purefit.translation.corpus.languages import Languages, fits, parts
from purefit.translation.corpus.markup.detection import SETS, TALK_TAGS, Kind, talk_lines
from purefit.translation.corpus.markup.parsing import Element, Schema, Segment, sgml_segments, xml_segments
from purefit.translation.corpus.reading import Stream, decode_lines

_TMX = Schema(
    ("tmx", "body", "tu", "tuv"), ("header", "note", "prop"), ("hi",), ("bpt", "ept", "it", "ph", "ut")
)
_WMT = Schema(("dataset", "collection", "doc", "src", "ref", "hyp", "p"), ("supplemental",))
_MTEVAL = Schema(("mteval", *SETS, "doc", "p", "hl", "h1", "h2", "headline", "poster", "text"), TALK_TAGS)


class Sentence(NamedTuple):
    """Its place, where the file gives one, shows whether two files are in step."""

    text: str
    document: str = ""
    number: str = ""


def sentences(file: Stream, name: str, kind: Kind) -> Iterator[Sentence]:
    """Those of a file that holds one language."""
    if kind == "talks":
        talks = itertools.groupby(talk_lines(decode_lines(file, name), name), lambda line: line[0])
        for talk, lines in talks:
            yield from (Sentence(text, talk, str(n) if talk else "") for n, (_, text) in enumerate(lines, 1))
        return
    read = sgml_segments if kind == "sgml" else functools.partial(xml_segments, lenient=True)
    versions: dict[str, tuple[str, ...]] = {}
    for text, within in read(file, name, _MTEVAL):
        document = within["doc"].attributes if "doc" in within else {}
        sets = [(tag, within[tag].attributes.get("refid", "")) for tag in SETS if tag in within]
        version, key = (*itertools.chain(*sets), document.get("sysid", "")), document.get("docid", "")
        if versions.setdefault(key, version) != version:
            raise DataError(
                f"{name}, line {within['seg'].line}, starts a second version of the document {key!r}; "
                "give the source and each reference as a file of its own"
            )
        yield Sentence(text, key, within["seg"].attributes.get("id", ""))


def _around(segment: Segment, name: str, *tags: str) -> Element:
    for tag in tags:
        if tag in segment.within:
            return segment.within[tag]
    line = segment.within["seg"].line
    raise DataError(f"{name}, line {line}, has a <seg> outside any <{tags[0]}>; put it in one, or delete it")


def _other_languages(name: str, found: Iterable[str], languages: Languages) -> DataError:
    return DataError(
        f"{name} has the languages {list(found)}, and {list(languages)} are needed; "
        "name two of them with --languages, source first"
    )


@functools.lru_cache(1024)
def _variants(tags: tuple[str, ...], wanted: str, other: str) -> list[str]:
    """The tags that mean `wanted`: its own or, failing that, those of its variants."""
    exact = [tag for tag in tags if parts(tag) == parts(wanted)]
    return exact or [tag for tag in tags if fits(tag, wanted) and parts(tag) != parts(other)]


def tmx_rows(file: Stream, name: str, languages: Languages, sources_only: bool) -> Iterator[tuple[str, ...]]:
    """Each unit's source and translations. A language that a unit lacks is a blank side."""
    seen: dict[str, None] = {}
    usable = False
    segments = xml_segments(file, name, _TMX)
    for unit, members in itertools.groupby(segments, lambda segment: _around(segment, name, "tu")):
        texts: dict[str, list[str]] = {}
        for segment in members:
            attributes = _around(segment, name, "tuv").attributes  # TMX 1.1 has lang
            texts.setdefault(attributes.get("xml:lang", attributes.get("lang", "")), []).append(segment.text)
        seen |= dict.fromkeys(texts)
        sides = []
        for wanted, other in (languages, languages[::-1]):
            tags = _variants(tuple(texts), wanted, other)
            if len({tuple(parts(tag)) for tag in tags}) > 1:
                raise DataError(
                    f"{name}, line {unit.line}, has {tags} for {wanted!r}; name one of them with --languages"
                )
            sides.append([text for tag in tags for text in texts[tag]])
        sources, targets = sides
        if len(sources) > 1:
            raise DataError(f"{name}, line {unit.line}, has a <tu> with several sources; keep one")
        usable = usable or bool(sources and (targets or sources_only))
        yield (*(sources or [""]), *(targets or [""]))
    if seen and not usable:
        raise _other_languages(name, seen, languages)


def _wmt_document(members: Iterable[Segment], name: str) -> dict[Element, dict[str, str]]:
    """For the source and each reference, the texts by their ids. Systems' outputs are left out."""
    versions: dict[Element, dict[str, str]] = {}
    for segment in members:
        if "supplemental" in segment.within or "hyp" in segment.within:
            continue
        texts, element = versions.setdefault(_around(segment, name, "src", "ref"), {}), segment.within["seg"]
        if (key := element.attributes.get("id", str(len(texts) + 1))) in texts:
            raise DataError(f"{name}, line {element.line}, repeats the <seg> id {key!r}; give it its own")
        texts[key] = segment.text
    return versions


def wmt_rows(file: Stream, name: str, languages: Languages, sources_only: bool) -> Iterator[tuple[str, ...]]:
    """Each source with its references. As in sacreBLEU, test suites and sources without one are left out."""
    counts: Counter[str] = Counter()
    segments = xml_segments(file, name, _WMT)
    for document, members in itertools.groupby(segments, lambda segment: _around(segment, name, "doc")):
        versions = _wmt_document(members, name)
        origins = [one for one in versions if one.tag == "src"]
        if len(origins) != 1 or any(x.keys() - versions[origins[0]].keys() for x in versions.values()):
            raise DataError(
                f"{name}, line {document.line}, has a <doc> whose references do not belong to one <src>; "
                "give each <seg> of a <ref> the id of its source"
            )
        tags = {one: one.attributes.get("lang", languages[one.tag == "ref"]) for one in versions}
        # The other direction reads a reference as the source.
        source = next((x for x in [*origins, *versions] if fits(tags[x], languages[0])), None)
        targets = [x for x in versions if x is not source and fits(tags[x], languages[1])]
        suite = "testsuite" in document.attributes
        if source is None or not (targets or sources_only or suite or len(versions) == 1):
            if sources_only or not (suite or len(versions) == 1):
                raise _other_languages(name, dict.fromkeys(tags.values()), languages)
            source = origins[0]
        for key in versions[origins[0]]:
            references = [text for one in targets if (text := versions[one].get(key))]
            kept = sources_only or (key in versions[source] and bool(references) and not suite)
            counts["kept" if kept else "in test suites" if suite else "without a reference"] += 1
            if kept:
                yield (versions[source].get(key, ""), *references)
    if not counts.pop("kept", 0) and counts:
        raise DataError(
            f"{name} has sources and no references; give the file that has both, or this one as SRC and the "
            "references as text"
        )
    for reason, count in counts.items():
        warnings.warn(f"{name}: left out {count:,} segments {reason}", stacklevel=1)


BILINGUAL = {"tmx": tmx_rows, "wmt": wmt_rows}
