"""The `<seg>` elements of an XML or SGML stream, one at a time."""

import functools
import html
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, NoReturn
from xml.parsers import expat

from purefit.errors import DataError
from purefit.translation.config import MAX_CHARACTERS
from purefit.translation.corpus.markup.detection import not_understood
from purefit.translation.corpus.reading import MAX_BYTES, Stream, decode_lines, too_long

_CHUNK = 2**16
_DEEPEST = 100
_GAP = "\0"  # where a placeholder stood; neither XML nor our lines of text can hold it
_BARE = re.compile(rb"&(?!#?\w+;|#?\w*\Z)|<(?![A-Za-z_/!?]|\Z)")
_ENTITY = re.compile(r"&(?:amp|lt|gt|quot|apos|#\d{1,7}|#x[0-9a-fA-F]{1,6});")
_SGML_TAG = re.compile(r"""<(/?)([A-Za-z]\w*)((?:\s(?:"[^"]*"|[^<>"])*+)?)>|<!--.*?-->|<[?!][^<>]*>""")
_SGML_SEGMENT = re.compile(r"<(/?)(seg)(\s[^<>]*)?>", re.I)
_SGML_ATTRIBUTE = re.compile(r"""\b(\w++)\s*=\s*(?:"([^"]*)"|'([^']*)'|(\S+))""")


class Schema(NamedTuple):
    """The elements that a format has beside `<seg>`. Any other is refused."""

    containers: tuple[str, ...]
    metadata: tuple[str, ...]  # whose text is skipped
    inline: tuple[str, ...] = ()  # in a segment, around some of its text
    codes: tuple[str, ...] = ()  # in a segment, around the formatting codes of the original document


@dataclass(eq=False)
class Element:
    tag: str
    attributes: dict[str, str]
    line: int


class Segment(NamedTuple):
    text: str
    within: dict[str, Element]  # by tag, the `<seg>` and the elements around it


class _Collector:
    """Takes a parser's events, and keeps only the segments that have not been handed on."""

    def __init__(self, schema: Schema, name: str) -> None:
        self._schema, self._name = schema, name
        self._open: list[Element] = []
        self._skipping = 0  # how many of the open elements are metadata or codes
        self._pieces: list[str] = []
        self._size = 0
        self._done: list[Segment] = []
        self.segment: Element | None = None

    def start(self, tag: str, attributes: dict[str, str], line: int) -> None:
        schema = self._schema
        known = (
            schema.inline + schema.codes if self.segment else ("seg", *schema.containers, *schema.metadata)
        )
        if (tag not in known and not self._skipping) or (tag == "seg" and self.segment):
            if tag == "seg":
                self.finish()
            raise not_understood(f"{self._name}, line {line},", f"<{tag}>")
        if len(self._open) == _DEEPEST:
            raise not_understood(f"{self._name}, line {line},", f"<{tag}> inside {_DEEPEST} other elements")
        self._open.append(Element(tag, attributes, line))
        if tag == "seg":
            self.segment, self._pieces, self._size = self._open[-1], [], 0
        elif tag == "ph":
            self.text(_GAP, line)
        self._skipping += tag in (schema.codes if self.segment else schema.metadata)

    def text(self, text: str, line: int) -> None:
        if self.segment is None:
            if not self._skipping and text.strip():
                raise DataError(
                    f"{self._name}, line {line}, has the text {text.strip()[:40]!r} outside any <seg>; "
                    "put it in one, or delete it"
                )
        elif not self._skipping or not any(one.tag in self._schema.codes for one in self._open):
            self._pieces.append(text)
            self._size += len(text)
            if self._size > MAX_CHARACTERS:
                raise too_long(f"{self._name}, line {self.segment.line}, has a <seg> that")

    def end(self, tag: str) -> None:
        if all(one.tag != tag for one in reversed(self._open)):  # SGML may close what it never opened
            return
        if tag == "seg":
            # A placeholder between two words, such as a line break, must not join them.
            text = "".join(self._pieces)
            if _GAP in text:
                text = re.sub(r"(?<=[!-\u052f])\0+(?=[0-9A-Za-z\xc0-\u052f])", " ", text).replace(_GAP, "")
            text = re.sub("[ \t\r\n]{2,}|[\t\r\n]", " ", text).strip(" ")
            self._done.append(Segment(text, {one.tag: one for one in self._open}))
            self.segment = None
        while True:  # and it may leave inner elements open
            closed = self._open.pop().tag
            self._skipping -= closed in (self._schema.codes if self.segment else self._schema.metadata)
            if closed == tag:
                break

    def is_open(self, tag: str) -> bool:
        return any(one.tag == tag for one in self._open)

    def finish(self) -> None:
        """Refuse a file that ends inside its outermost element, or a segment that does not end."""
        if element := self.segment or (self._open[0] if self._open else None):
            raise DataError(
                f"{self._name}, line {element.line}, opens a <{element.tag}> that is never closed; "
                f"if the file is whole, add </{element.tag}>"
            )

    def take(self) -> list[Segment]:
        done, self._done = self._done, []
        return done


def xml_segments(file: Stream, name: str, schema: Schema, *, lenient: bool = False) -> Iterator[Segment]:
    """Expat opens nothing that a document names, and entities are refused before any is expanded.

    `lenient` takes an `&` or `<` that can start no markup as text, as IWSLT's files need.
    """
    collector, parser = _Collector(schema, name), expat.ParserCreate()

    def refuse_entity(entity: str, *_: object) -> NoReturn:
        raise DataError(
            f"{name}, line {parser.CurrentLineNumber}, has the entity {entity!r}, and purefit expands none; "
            "write its text in its place, and delete any <!ENTITY>"
        )

    parser.StartElementHandler = lambda tag, found: collector.start(tag, found, parser.CurrentLineNumber)
    parser.CharacterDataHandler = lambda text: collector.text(text, parser.CurrentLineNumber)
    parser.EndElementHandler = collector.end
    parser.EntityDeclHandler = parser.SkippedEntityHandler = refuse_entity
    fed, before = 0, b""
    while True:
        chunk = file.read(_CHUNK)
        # The repair would damage UTF-16, and the text of CDATA.
        lenient = lenient and b"\0" not in chunk and b"<![CDATA[" not in before + chunk
        mended = _BARE.sub(lambda bare: b"&#%d;" % bare[0][0], chunk) if lenient else chunk
        try:
            parser.Parse(mended, not chunk)
        except DataError:
            yield from collector.take()
            raise
        except expat.ExpatError as error:
            yield from collector.take()
            raise DataError(
                f"{name}, line {error.lineno}, column {error.offset + 1}, is not well-formed XML: "
                f"{expat.ErrorString(error.code)}"
            ) from None
        except (ValueError, LookupError) as error:
            raise DataError(
                f"{name} has an encoding that cannot be read ({error}); save it as UTF-8, and declare that"
            ) from None
        yield from collector.take()
        if not chunk:
            return
        fed, before = fed + len(mended), chunk[-9:]
        # Expat keeps an unfinished tag in memory. On some systems its count of bytes has only 32 bits.
        if (fed - parser.CurrentByteIndex) % 2**32 > MAX_BYTES:
            raise too_long(f"{name}, line {parser.CurrentLineNumber}, has a tag or comment that")


def sgml_segments(file: Stream, name: str, schema: Schema) -> Iterator[Segment]:
    """WMT's `.sgm` files are not XML: names have any case, values may lack quotes, `&` and `<` are bare."""
    collector = _Collector(schema, name)
    unescape = functools.partial(_ENTITY.sub, lambda entity: html.unescape(entity[0]))
    for number, line in enumerate(decode_lines(file, name), 1):
        position = 0
        while tag := (_SGML_SEGMENT if collector.segment else _SGML_TAG).search(line, position):
            collector.text(unescape(line[position : tag.start()]), number)
            position, element = tag.end(), (tag[2] or "").lower()
            if tag[1] or (element and element != "seg" and collector.is_open(element)):
                collector.end(element)  # a new <p> also ends the one before
            if element and not tag[1]:
                found = _SGML_ATTRIBUTE.findall(tag[3] or "")
                collector.start(element, {key.lower(): "".join(value) for key, *value in found}, number)
                if tag[0].endswith("/>"):
                    collector.end(element)
        collector.text(unescape(line[position:]) + "\n", number)
        yield from collector.take()
    collector.finish()
