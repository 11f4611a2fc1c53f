"""Telling a table's header from a pair of sentences."""

import re
import unicodedata

from purefit.translation.corpus.languages import CODES, Languages

_SOURCE = """source src original input ausgangssprache ausgangstext quellsprache quelltext originaltext
    origen origem origine originale brontaal исходный оригинал 原文 源语言 源文本 원문"""
_TARGET = """target tgt trg translation translated reference ref output destination zielsprache zieltext ziel
    übersetzung cible traduction destino meta traducción tradução traduzione doeltaal vertaling перевод
    целевой 译文 譯文 訳文 翻訳 翻译 目标语言 目标文本 번역문"""
_ROLES = dict.fromkeys(_SOURCE.split(), "source") | dict.fromkeys(_TARGET.split(), "target")
# Words that say no more than that a column holds text.
_FILLERS = re.compile(
    r"(language|lang|text|sentence|sent|segment|phrase|string|term|word|side|column|col|field|version)s?|"
    r"the|in|of|sprache|satz|spalte|langue|texte|colonne|idioma|lengua|lingua|língua|texto|testo|frase|язык|текст"
)
_LANGUAGE = re.compile("(?i)lang|sprache|idioma|l[eií]ngua|taal|язык|语言")
# Unknown codes count only in one case throughout, since "No" and "Hi" are sentences.
_CODE = re.compile(r"[a-z]{2}|[A-Z]{2}|[a-z]{2,3}[-_]([A-Z]{2}|[A-Z][a-z]{3})")
_ALSO_WORDS = {"no", "hi", "he", "is", "my", "lo", "ta", "cat", "dan", "ben", "fin", "lit", "est", "nor"}
_USUAL_PAIRS = [{"from", "to"}, {"front", "back"}, {"question", "answer"}, {"0", "1"}]
_MOST_WORDS = 5


def filled(cells: list[str]) -> list[str]:
    return [text for cell in cells if (text := cell.strip().strip(' "'))]


def _words(cell: str) -> list[str]:
    """`sourceText`, `source_text` and `Source text:` have the same."""
    spaced = re.sub("(?<=[a-z])(?=[A-Z])", " ", unicodedata.normalize("NFC", cell))
    return re.findall(r"[^\W\d_]+", spaced.lower())


def _role(cell: str) -> str | None:
    """Which side the cell names, if it says nothing else."""
    telling = [word for word in _words(cell) if not _FILLERS.fullmatch(word)]
    return _ROLES.get(telling[0]) if len(telling) == 1 and not _ends_a_sentence(cell) else None


def _ends_a_sentence(cell: str) -> bool:
    return cell.endswith(tuple(".!?。！？"))  # noqa: RUF001


def named(cells: list[str], languages: Languages) -> list[int] | None:
    """The source's and the target's column, if this row names them."""
    names = [cell.strip().strip(' "').lower() for cell in cells]
    for header in ([language.lower() for language in languages], ["source", "target"], ["src", "tgt"]):
        if all(names.count(name) == 1 for name in header):
            return [names.index(name) for name in header]
    # "English" and "en" are one language. In a wider table, such cells may be a column of language codes.
    codes, wanted = ([CODES.get(name.lower()) for name in row] for row in (filled(cells), languages))
    if (
        len(filled(cells[:2])) == 2
        and None not in wanted
        and codes in (wanted, wanted[::-1])
        and len(set(codes)) == 2
    ):
        return [codes.index(code) for code in wanted]
    # In a wider table, a column headed "Source language" may hold that language's name, and not its text.
    wide = len(filled(cells)) > 2
    roles = [None if wide and _LANGUAGE.search(cell) else _role(cell.strip(' "')) for cell in cells]
    if roles.count("source") == roles.count("target") == 1:
        return [roles.index("source"), roles.index("target")]
    return None


def _is_label(cell: str) -> bool:
    """Whether the cell is a language's code, or has only the words of headers outside its brackets."""
    if _CODE.fullmatch(cell):
        return True
    words = _words(re.sub(r"(?<=.)[(\[].*[)\]]$", "", cell))
    if not words or (len(words) == 1 and words[0] in _ALSO_WORDS):
        return False
    if len(words) == 2 and words[0] in CODES and re.fullmatch(r"(?i)[a-z]{2}[-_][a-z]{2,4}", cell):
        return True
    return all(word in CODES or word in _ROLES or _FILLERS.fullmatch(word) for word in words)


def _meanings(cell: str) -> tuple[set[str], set[str]]:
    """The roles and the languages that a short cell mentions. Codes are left out: many are words."""
    words = _words(cell)
    if len(words) > _MOST_WORDS:
        return set(), set()
    names = [word for word in words if len(word) > 3 or not word.isascii()]
    return {_ROLES[x] for x in words if x in _ROLES}, {CODES[x] for x in names if x in CODES}


def _two_phrases(cells: list[str]) -> list[str]:
    """The texts of a row that has two different ones and no whole sentence. Otherwise none."""
    texts = filled(cells)
    return texts if len(set(texts)) == len(texts) == 2 and not any(map(_ends_a_sentence, texts)) else []


def names_two_sides(cells: list[str]) -> bool:
    """Whether two cells mention different languages or roles, which a sentence and its translation do not."""
    if not (texts := _two_phrases(cells)):
        return False
    first, second = map(_meanings, texts)
    return any(ours and theirs and not ours & theirs for ours, theirs in zip(first, second, strict=True))


def stands_apart(rows: list[list[str]]) -> bool:
    """Whether the first of these rows has two cells, but is laid out as a title and not as the rest."""
    if len(rows) < 3 or not (texts := _two_phrases(rows[0])):
        return False
    if not filled(rows[1]):
        is_prose = any(mark in text for text in texts for mark in ',;"')
        return not is_prose and len(rows) > 3 and all(map(filled, rows[2:4]))
    # A typed title that its own comma splits, or a label with its value.
    spaced = [len(cells) > 1 and cells[1].startswith(" ") for cells in rows]
    return (spaced[0] and not any(spaced[1:])) or (texts[0].endswith(":") and not texts[1].endswith(":"))


def looks_like_header(cells: list[str]) -> bool:
    """Whether a row of two cells reads as the names of columns, and not as a pair."""
    texts = _two_phrases(cells)
    return bool(texts) and (
        all(map(_is_label, texts)) or set(map(str.lower, texts)) in _USUAL_PAIRS or names_two_sides(cells)
    )
