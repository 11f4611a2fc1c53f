"""Input that comes bit by bit."""

import io
import os
import pty
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

import purefit as pf
from purefit.translation import Input
from purefit.translation.chunks import chunks
from purefit.translation.corpus import sides

SGML = b'<srcset>\n<doc docid="1">\n<seg id="1">A dog.</seg>\n<seg id="2">A cat.</seg>\n</doc>\n</srcset>\n'
TMX = """<?xml version="1.0"?>\n<!-- a\nnote -->\n<tmx><body>\n<tu><tuv xml:lang="en"><seg>A dog.</seg></tuv>
<tuv xml:lang="de"><seg>Ein Hund.</seg></tuv></tu>\n</body></tmx>\n"""
DOCUMENTS = [SGML, SGML.partition(b"\n")[2].replace(b"</srcset>", b""), TMX.encode(), TMX.encode("utf-16")]
DOCUMENTS += [TMX.partition("\n")[2].encode(), b"<html>\n<p>A dog.</p>\n</html>\n"]


def batches(file, most=1000):
    lines = Input(file)
    return ([text for (text,) in chunk.values()] for chunk in chunks(zip(lines), most, lines.waiting))


@pytest.mark.parametrize("opened", [os.pipe, lambda: pty.openpty()[::-1]], ids=["pipe", "terminal"])
@pytest.mark.parametrize("first", ["A dog.", "", "<unk>", "<b>A dog.</b>", "<2de> A dog.", "<p>A dog.</p>"])
def test_what_has_come_is_answered_while_the_file_is_open(opened, first):
    ours, theirs = opened()
    # The writer is closed first, so that a reader that waits in vain ends too.
    with os.fdopen(ours, "rb") as file, ThreadPoolExecutor(1) as pool, os.fdopen(theirs, "wb", 0) as writer:
        found = batches(file)
        for written, expected in (
            (f"{first}\n", first),
            ("A cat.\nHalf a", "A cat."),
            (" line.\n", "Half a line."),
        ):
            writer.write(written.encode())
            assert pool.submit(next, found).result(20) == [expected]


def test_lines_that_are_waiting_go_in_full_batches(tmp_path):
    (path := tmp_path / "lines").write_bytes(content := b"A dog runs through a long, long field.\n" * 2500)
    with path.open("rb") as file:
        assert (
            list(map(len, batches(file))) == list(map(len, batches(io.BytesIO(content)))) == [1000, 1000, 500]
        )
    ours, theirs = os.pipe()
    with os.fdopen(ours, "rb") as file, os.fdopen(theirs, "wb", 0) as writer:
        writer.write(b"A dog.\n" * 250)
        found = batches(file, 100)
        assert [len(next(found)) for _ in range(3)] == [100, 100, 50]


class Slow(io.BytesIO):
    """A file of which only `size` bytes come at a time, and never before they are asked for."""

    def __init__(self, content, size, silent):
        super().__init__(content)
        self.size, self.fileno = size, lambda: silent

    def read1(self, size):
        return super().read1(min(size, self.size))


def outcome(read):
    try:
        return list(read())
    except pf.DataError as error:
        return str(error)


PIECES = st.sampled_from(
    [b"A dog.", b" ", b"\n", b"\r\n", b"\r", b"\xef\xbb\xbf", "ä".encode(), b"\xff", b"\0"]
)


@given(st.sampled_from(DOCUMENTS) | st.lists(PIECES).map(b"".join), st.integers(1, 40))
def test_text_and_markup_that_come_slowly_are_read_as_a_file_is(content, size):
    silent, writer = os.pipe()
    try:
        found = outcome(lambda: Input(Slow(content, size, silent)))
    finally:
        os.close(silent), os.close(writer)
    assert found == outcome(lambda: sides.sources(io.BytesIO(content), "the input", ("en", "de")))


def test_a_file_of_text_is_refused():
    with pytest.raises(pf.PurefitError, match="binary"):
        Input(io.StringIO("A dog."))
