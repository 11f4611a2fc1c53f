import gzip
import hashlib
import http.server
import threading
import types

import pytest

from purefit.errors import DataError
from purefit.translation import corpus, multi30k


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    served = {name: gzip.compress(f"{name}\n".encode()) for name in multi30k.SHA256}
    requests = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            self.send_response(200)
            self.end_headers()
            self.wfile.write(served[self.path[1:]])

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(multi30k, "URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setattr(multi30k, "SHA256", {n: hashlib.sha256(c).hexdigest() for n, c in served.items()})
        yield types.SimpleNamespace(served=served, requests=requests, server=server)
        server.shutdown()


def test_it_downloads_once_and_mends_a_damaged_file(mirror):
    splits = multi30k.fetch()
    assert corpus.read_parallel(splits["val"]) == [["val.en.gz"], ["val.de.gz"]]
    splits["train"][1].write_bytes(b"cut")
    assert multi30k.fetch() == multi30k.fetch() == splits
    assert mirror.requests[6:] == ["/train.de.gz"]


def test_a_wrong_sum_is_refused_and_not_kept(mirror, tmp_path):
    mirror.served["train.en.gz"] = b"a login page"
    with pytest.raises(DataError, match=r"train\.en\.gz does not match its SHA-256"):
        multi30k.fetch()
    assert not list(tmp_path.rglob("*.gz"))


def test_without_a_network_the_error_says_how_to_pass_files(mirror):
    mirror.server.shutdown()
    mirror.server.server_close()
    with pytest.raises(DataError, match=r"cannot download .* --train SRC TGT"):
        multi30k.fetch()
