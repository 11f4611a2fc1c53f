import functools
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import purefit as pf
from purefit.compiler.cpu import build

pytestmark = pytest.mark.inductor


@pytest.fixture
def home(tmp_path, monkeypatch):
    """A machine that has built nothing yet."""
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    (tmp_path / "one.cpp").write_text('extern "C" void one(Element* out) { *out = 1; }')
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(build, "library", functools.cache(build.library.__wrapped__))
    return tmp_path / "hub"


def works():
    if not build.has_kernels(Path("one.cpp"), torch.float32):
        return False
    build.call_kernel(Path("one.cpp"), "one", out := torch.zeros(1))
    return out == 1


def test_a_second_process_neither_compiles_nor_imports_the_compiler(home):
    assert works()
    script = "import pathlib, sys, torch; from purefit.compiler.cpu import build"
    script += "; assert build.has_kernels(pathlib.Path('one.cpp'), torch.float32)"
    subprocess.run(
        [sys.executable, "-c", f"{script}; assert 'torch._inductor' not in sys.modules"], check=True
    )


@pytest.mark.parametrize("size", [0, 8192, -1])
def test_a_library_that_was_cut_short_is_built_again(home, monkeypatch, size):
    assert works()
    [kept] = (home / "purefit").iterdir()
    (other := home / "other" / "hub" / "purefit").mkdir(parents=True)
    (other / kept.name).write_bytes(kept.read_bytes()[:size])
    monkeypatch.setenv("TORCH_HOME", str(other.parents[1]))
    build.library.cache_clear()
    assert works() and (other / kept.name).read_bytes() == kept.read_bytes()


def test_a_home_that_cannot_be_written_to_is_no_obstacle(home):
    home.touch()
    assert works()


def test_without_a_compiler_plain_code_runs(home, monkeypatch):
    monkeypatch.setattr(build, "has_compiler", lambda: False)
    assert not works()


def test_a_failed_build_says_why_once(home, monkeypatch):
    monkeypatch.setitem(build.ELEMENTS, torch.float32, "no_such_type")
    with pytest.warns(pf.EagerWarning, match="one.cpp does not compile.*no_such_type"):
        assert not works()
    assert not works()


def test_a_file_that_a_kill_cut_short_in_inductors_cache_is_built_again(tmp_path):
    """The comment makes the library one that no other test loads."""
    script = f"""
import os, torch
from pathlib import Path
from purefit.compiler.cpu import build

build.ELEMENTS[torch.float32] = "float /* {tmp_path} {os.getpid()} */"
built = build.library(Path(build.__file__).with_name("attention.cpp"), torch.float32)._name
assert os.path.getsize(built) > 8192
os.truncate(built, 8192)
os._exit(0)
"""
    for home in ("first", "second"):
        subprocess.run(
            [sys.executable, "-c", script], env=os.environ | {"TORCH_HOME": str(tmp_path / home)}, check=True
        )
