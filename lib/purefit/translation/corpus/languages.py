"""The codes and names by which files call common languages."""

import re

Languages = tuple[str, str]  # the source's and the target's

# Each entry is a two-letter code, its three-letter codes, and names in lower case.
_KNOWN = """
ar ara arabic arabisch arabe árabe العربية; bg bul bulgarian български; bn ben bengali; ca cat catalan català;
cs ces cze czech tschechisch čeština; da dan danish dänisch dansk; el ell greek griechisch ελληνικά;
de deu ger german deutsch allemand alemán alemão tedesco duits немецкий 德语 德文 ドイツ語;
en eng english englisch anglais inglés inglês inglese engels английский 英语 英文 英語 영어;
es spa spanish spanisch espagnol español espanhol spagnolo; et est estonian eesti; fa fas persian farsi;
fi fin finnish finnisch suomi; fr fra fre french französisch français francés francês francese frans 法语;
he heb hebrew עברית; hi hin hindi; hr hrv croatian hrvatski; hu hun hungarian ungarisch magyar;
id ind indonesian; is isl icelandic; it ita italian italienisch italien italiano; km khm khmer; lo lao;
ja jpn japanese japanisch japonais 日本語 日语; ko kor korean koreanisch 한국어; lt lit lithuanian;
lv lav latvian; my mya burmese; nl nld dut dutch niederländisch nederlands; no nor norwegian norsk;
pl pol polish polnisch polski; pt por portuguese portugiesisch portugais português; ro ron romanian română;
ru rus russian russisch russe ruso русский; sk slk slovak; sl slv slovenian slovene; sr srp serbian;
sv swe swedish schwedisch svenska; sw swa swahili; th tha thai; tr tur turkish türkisch türkçe;
uk ukr ukrainian українська; ur urd urdu; vi vie vietnamese; bo bod tibetan; ta tam tamil;
zh zho cmn chinese mandarin chinesisch chinois 中文 汉语 中国語
"""
CODES = {name: entry.split()[0] for entry in _KNOWN.split(";") for name in entry.split()}
# German inflects these names, as in "Deutscher Text".
CODES |= {name + end: code for name, code in CODES.items() if name.endswith("sch") for end in ("e", "er")}


def parts(tag: str) -> list[str]:
    """A language's two-letter code, if it is known, and its variant: `EN_us` gives `["en", "us"]`."""
    language, *variant = re.split("[-_]", tag.strip().lower())
    return [CODES.get(language, language), *variant]


def fits(tag: str, wanted: str) -> bool:
    """Whether the two are one language, or one is a variant of the other, as `en-US` is of `en`."""
    return all(ours == theirs for ours, theirs in zip(parts(tag), parts(wanted), strict=False))
