"""Fetching the presets' corpora, once."""

import dataclasses
import hashlib
import os
import urllib.request
from http.client import HTTPException
from pathlib import Path

from purefit import extend
from purefit.errors import DataError
from purefit.extend import import_extra
from purefit.translation.corpus.corpus import Corpus
from purefit.translation.corpus.languages import Languages

MULTI30K_URL = "https://raw.githubusercontent.com/multi30k/dataset/a3d2e0d26b56f3846f66a952536ffed4e401d05a/data/task1/raw"
MULTI30K_SHA256 = {
    "train.en.gz": "d79cfa999dd4c51d2cb42499b6796d5a882c3a8a961923c25a898c90f8bbd56f",
    "train.de.gz": "726e39b2fa9eb9ffb6dc763fb35a179f80fae06ffc5d28b6ace5faa883de28a6",
    "val.en.gz": "14f7d25ddd868909a9213e361768460edcacdd6ab9d1e77b92560dc10c10dc28",
    "val.de.gz": "f0cba2f995189cf5770f29a8a9a537a3ad3f51657ad873405082ff6863a5e75a",
    "test_2016_flickr.en.gz": "611d361c6334bc7246101d48097c13cf5c4413c5befc793cc629934359d532d9",
    "test_2016_flickr.de.gz": "9204244e408ccb38d2a55cfcd344df15005fc42a07a6e55ca6c52b6ababb8cc8",
}
WMT14 = "wmt/wmt14"
WMT14_FILES = {
    "train": [f"de-en/train-0000{part}-of-00003.parquet" for part in range(3)],
    "valid": ["de-en/validation-00000-of-00001.parquet"],
    "test": ["de-en/test-00000-of-00001.parquet"],
}
_ADVICE = "To use files that you have, pass --train SRC TGT --valid SRC TGT"


def fetch(dataset: str, languages: Languages = ("en", "de")) -> dict[str, Corpus]:
    """The "train", "valid" and "test" corpus of "multi30k" or "wmt14", in either direction."""
    if sorted(languages) != ["de", "en"]:
        raise DataError(f"{dataset} is fetched in en and de, not in {' and '.join(languages)}. {_ADVICE}")
    splits = {"multi30k": _multi30k, "wmt14": _wmt14}[dataset](languages)
    return {split: dataclasses.replace(corpus, download=(dataset, split)) for split, corpus in splits.items()}


def _wmt14(languages: Languages) -> dict[str, Corpus]:
    import_extra("pyarrow", "wmt")  # before the download, and not after it
    hub = import_extra("huggingface_hub", "wmt")

    def download(name: str) -> Path:
        try:
            return Path(hub.hf_hub_download(WMT14, name, repo_type="dataset"))
        except (
            Exception
        ) as error:  # its HTTP client, and so the kinds of error, differ from release to release
            raise DataError(f"cannot download {name} of {WMT14}: {str(error).strip()}. {_ADVICE}") from None

    return {split: Corpus(list(map(download, names)), languages) for split, names in WMT14_FILES.items()}


def _multi30k(languages: Languages) -> dict[str, Corpus]:
    """By Elliott, Frank, Sima'an and Specia (2016), for non-commercial research."""
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "purefit" / "multi30k"
    for name, checksum in MULTI30K_SHA256.items():
        path = folder / name
        if not path.exists() or hashlib.sha256(path.read_bytes()).hexdigest() != checksum:
            content = _download(f"{MULTI30K_URL}/{name}", checksum)
            folder.mkdir(parents=True, exist_ok=True)
            extend.write_whole(path, content)
    splits = {"train": "train", "valid": "val", "test": "test_2016_flickr"}
    return {
        split: Corpus([folder / f"{stem}.{x}.gz" for x in languages], languages)
        for split, stem in splits.items()
    }


def _download(url: str, checksum: str) -> bytes:
    try:
        with urllib.request.urlopen(url, timeout=30) as response:
            content = response.read()
    except (OSError, HTTPException) as error:
        raise DataError(f"cannot download {url}: {error}. {_ADVICE}") from None
    if hashlib.sha256(content).hexdigest() != checksum:
        raise DataError(f"the download of {url} does not match its SHA-256 sum. {_ADVICE}")
    return content
