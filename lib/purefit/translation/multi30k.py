"""Fetching Multi30k (Elliott, Frank, Sima'an and Specia, 2016), which is for non-commercial research."""

import hashlib
import os
import urllib.request
from http.client import HTTPException
from pathlib import Path

from purefit import files
from purefit.errors import DataError

URL = "https://raw.githubusercontent.com/multi30k/dataset/a3d2e0d26b56f3846f66a952536ffed4e401d05a/data/task1/raw"
SHA256 = {
    "train.en.gz": "d79cfa999dd4c51d2cb42499b6796d5a882c3a8a961923c25a898c90f8bbd56f",
    "train.de.gz": "726e39b2fa9eb9ffb6dc763fb35a179f80fae06ffc5d28b6ace5faa883de28a6",
    "val.en.gz": "14f7d25ddd868909a9213e361768460edcacdd6ab9d1e77b92560dc10c10dc28",
    "val.de.gz": "f0cba2f995189cf5770f29a8a9a537a3ad3f51657ad873405082ff6863a5e75a",
    "test_2016_flickr.en.gz": "611d361c6334bc7246101d48097c13cf5c4413c5befc793cc629934359d532d9",
    "test_2016_flickr.de.gz": "9204244e408ccb38d2a55cfcd344df15005fc42a07a6e55ca6c52b6ababb8cc8",
}


def fetch() -> dict[str, tuple[Path, Path]]:
    """The English and German file of each split. Files that the user's cache lacks are downloaded."""
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "purefit" / "multi30k"
    for name, checksum in SHA256.items():
        path = folder / name
        if not path.exists() or hashlib.sha256(path.read_bytes()).hexdigest() != checksum:
            content = _download(f"{URL}/{name}", checksum)
            folder.mkdir(parents=True, exist_ok=True)
            files.write_whole(path, content)
    splits = {name.partition(".")[0] for name in SHA256}
    return {split: (folder / f"{split}.en.gz", folder / f"{split}.de.gz") for split in splits}


def _download(url: str, checksum: str) -> bytes:
    advice = "To use files that you have, pass --train SRC TGT --valid SRC TGT"
    try:
        with urllib.request.urlopen(url, timeout=30) as response:
            content = response.read()
    except (OSError, HTTPException) as error:
        raise DataError(f"cannot download {url}: {error}. {advice}") from None
    if hashlib.sha256(content).hexdigest() != checksum:
        raise DataError(f"the download of {url} does not match its SHA-256 sum. {advice}")
    return content
