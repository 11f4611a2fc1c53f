"""Which markup a file has, by its content and whatever its name."""

import re
from collections.abc import Iterable, Iterator
from typing import Literal, TypeAlias

from purefit.errors import DataError

# TMX and WMT's XML hold both languages. The others hold one: NIST's format as XML, which IWSLT uses, the same
# as SGML, which WMT used until 2020, and IWSLT's training text.
Kind: TypeAlias = Literal["tmx", "wmt", "mteval", "sgml", "talks"]

TALK_TAGS = ("url", "keywords", "speaker", "talkid", "title", "description", "reviewer", "translator")
SETS = ("srcset", "refset", "tstset")

_NAME = r"[A-Za-z_][\w:.-]*+"
_ROOT = re.compile(
    rf"(?:\s|<\?.*?\?>|<!--.*?-->|<!DOCTYPE[^\[>]*+(?:\[.*?\]\s*)?>)*+<({_NAME})[\s/>]", re.DOTALL | re.I
)
_DECLARATION = re.compile(r"\s*(<\?xml\b|<!DOCTYPE\b)", re.I)
_TAG = re.compile(rf"<(/?)({_NAME})(\s[^<>=]*+=[^<>]*+)?\s*/?>")
_SEGMENT = re.compile(r"\s*<seg(\s+id\s*=[^<>]*>|>.*</seg>)", re.I)
_TALK_LINE = re.compile(rf"\s*<({'|'.join(TALK_TAGS)})\b[^<>]*>.*</\1>\s*")
# These stand inside sentences: a tokenizer's marks, and the formatting of subtitles and messages.
_IN_SENTENCES = re.compile(r"unk|pad|s|bos|eos|sep|mask|blank|[abgiux]|br|em|strong|font|span|code", re.I)
_SEVERAL = 3  # lines of tags alone


def not_understood(place: str, tag: str) -> DataError:
    return DataError(
        f"{place} has the markup {tag[:80]}, which purefit does not read; remove the markup, or give the "
        "text with one sentence on each line"
    )


def _structure(line: str) -> re.Match[str] | None:
    """The first tag of a line that is an element of a document, and not a sentence with tags in it."""
    if not (first := _TAG.match(line)) or not line.endswith(">"):
        return None
    closing, name, attributes = first.groups()
    if _IN_SENTENCES.fullmatch(name) and not (name == "s" and attributes):
        return None
    return first if closing or attributes or f"</{name}>" in line or "><" in line else None


def _unknown_tag(head: str) -> str | None:
    """A tag of the document that these lines start, if they are not sentences."""
    lines = [text for line in head.split("\n") if (text := line.strip())]
    if len(lines) == 1 and "</" in head:  # a document on one line, which was cut anywhere
        lines = [lines[0][: lines[0].rfind(">") + 1]] if len(head) > 10_000 else lines
    tags = [tag for line in lines if (tag := _structure(line))]
    alone = [tag for tag in tags if not _TAG.sub("", tag.string).strip()]
    first = _TAG.fullmatch(lines[0]) if lines else None
    if first and not _IN_SENTENCES.fullmatch(first[2]) and (tags or first[2].lower() == "html"):
        return first[0]
    return tags[0][0] if 2 * len(tags) > len(lines) or len(alone) >= _SEVERAL else None


def detect(head: str, name: str) -> Kind | None:
    """The markup of a file that starts with `head`, or None for plain text. Unknown markup is refused."""
    found, declared = _ROOT.match(head), _DECLARATION.match(head)
    root = found[1].lower() if found else None
    roots: dict[str | None, Kind] = {"tmx": "tmx", "dataset": "wmt", "mteval": "mteval"}
    if root in roots:
        return roots[root]
    if root in SETS or (root in ("doc", "seg", "p", *TALK_TAGS) and re.search(r"(?i)<seg\s+id|</seg>", head)):
        return "mteval" if declared and root in SETS else "sgml"
    if declared:
        raise not_understood(name, f"<{found[1]}>" if found else declared[1])
    tags = {tag[1] for line in head.splitlines() if (tag := _TALK_LINE.fullmatch(line))}
    if root in ("doc", *TALK_TAGS) and tags & {"url", "talkid", "keywords", "speaker", root}:
        return "talks"
    if unknown := _unknown_tag(head):
        raise not_understood(name, unknown)
    return None


def plain(lines: Iterable[str], name: str) -> Iterator[str]:
    """The lines of a text file. A marked-up corpus that was appended to it is refused."""
    for number, line in enumerate(lines, 1):
        if "<" in line and (_SEGMENT.match(line) or line.lstrip().startswith(("<talkid>", "<tuv "))):
            raise not_understood(f"{name}, line {number},", line[line.index("<") : line.find(">") + 1])
        yield line


def talk_lines(lines: Iterable[str], name: str) -> Iterator[tuple[str, str]]:
    """Each sentence of an IWSLT `train.tags` file, after its talk's id. The file is not XML."""
    talk, closing, opened = "", "", 0
    for number, line in enumerate(lines, 1):
        text = line.strip()
        tag = _TAG.match(text)
        if closing:  # a description of several lines
            if tag and tag[2] in TALK_TAGS and not tag[1]:
                break
            closing = "" if text.endswith(closing) else closing
        elif tag and tag[2] in TALK_TAGS and not tag[1]:
            talk = _TAG.sub("", text).strip() if tag[2] == "talkid" else talk
            if not text.endswith((f"</{tag[2]}>", "/>")):
                closing, opened = f"</{tag[2]}>", number
        elif tag and tag[2] in ("doc", "transcript") and tag[0] == text:
            continue
        elif tag and _structure(text):
            raise not_understood(f"{name}, line {number},", tag[0])
        else:
            yield talk, text
    if closing:
        raise DataError(f"{name}, line {opened}, opens a tag that is never closed; end it with {closing}")
