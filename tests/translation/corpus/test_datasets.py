import functools
import gzip
import hashlib
import http.server
import io
import threading
import types

import huggingface_hub
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from purefit.errors import DataError
from purefit.translation.corpus import datasets


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    served = {name: gzip.compress(f"{name}\n".encode()) for name in datasets.MULTI30K_SHA256}
    requests = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            self.do_HEAD()
            self.wfile.write(served.get(self.path[1:], b""))

        def do_HEAD(self):
            content = served.get(self.path[1:])
            self.send_response(404 if content is None else 200)
            self.send_header("Content-Length", str(len(content or b"")))
            self.send_header("ETag", hashlib.sha256(content or b"").hexdigest())
            self.send_header("X-Repo-Commit", "0" * 40)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(datasets, "MULTI30K_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setattr(
            datasets, "MULTI30K_SHA256", {n: hashlib.sha256(c).hexdigest() for n, c in served.items()}
        )
        yield types.SimpleNamespace(served=served, requests=requests, server=server)
        server.shutdown()


def test_it_downloads_once_and_mends_a_damaged_file(mirror):
    splits = datasets.fetch("multi30k")
    assert list(splits["valid"]) == [("val.en.gz", "val.de.gz")]
    assert list(datasets.fetch("multi30k", ("de", "en"))["valid"]) == [("val.de.gz", "val.en.gz")]
    splits["train"].paths[1].write_bytes(b"cut")
    assert datasets.fetch("multi30k") == datasets.fetch("multi30k") == splits
    assert mirror.requests[6:] == ["/train.de.gz"]


def test_a_wrong_sum_is_refused_and_not_kept(mirror, tmp_path):
    mirror.served["train.en.gz"] = b"a login page"
    with pytest.raises(DataError, match=r"train\.en\.gz does not match its SHA-256"):
        datasets.fetch("multi30k")
    assert not list(tmp_path.rglob("*.gz"))


def test_without_a_network_the_error_says_how_to_pass_files(mirror):
    mirror.server.shutdown()
    mirror.server.server_close()
    with pytest.raises(DataError, match=r"cannot download .* --train SRC TGT"):
        datasets.fetch("multi30k")


def test_wmt14_comes_once_through_the_hub(mirror, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
    local = functools.partial(
        huggingface_hub.hf_hub_download, endpoint=datasets.MULTI30K_URL, cache_dir=tmp_path, token=False
    )
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", local)
    with pytest.raises(DataError, match=r"(?s)cannot download de-en/train-00000.* --train SRC TGT"):
        datasets.fetch("wmt14")
    names = [f"train-0000{part}-of-00003" for part in range(3)]
    for name in [*names, "validation-00000-of-00001", "test-00000-of-00001"]:
        pq.write_table(pa.table({"translation": [{"de": name, "en": "x"}]}), content := io.BytesIO())
        mirror.served[f"datasets/wmt/wmt14/resolve/main/de-en/{name}.parquet"] = content.getvalue()
    assert list(datasets.fetch("wmt14")["train"]) == [("x", name) for name in names]
    assert list(datasets.fetch("wmt14")["valid"]) == [("x", "validation-00000-of-00001")]
    assert sum("parquet" in path for path in mirror.requests) == 5
