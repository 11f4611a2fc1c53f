"""Whatever a kill leaves in the compiler's cache, the next start goes on compiled, to the same bits."""

import os
import shutil
import subprocess
import sys

import filelock
import pytest
import torch

import purefit as pf
from purefit._internal import torch_private

pytestmark = [pytest.mark.inductor, pytest.mark.skipif(sys.platform != "linux", reason="damages ELF files")]

# The sum rounds by the width of the vectors.
SCRIPT = """
import hashlib, warnings, torch, purefit as pf

warnings.simplefilter("error", pf.EagerWarning)
torch.set_num_threads(1)
torch.manual_seed(0)
x, net = torch.randn(64, 100), torch.nn.Linear(100, 1, bias=False)
run = pf.fit(net, "sgd", "mse", (x, x[:, :1]), epochs=2, compile=True, progress=False)
assert run.compiled
results = pf.jit(lambda x: x.exp().sum(1))(x), run.model.params["weight"]
print([hashlib.sha256(one.numpy().tobytes()).hexdigest() for one in results])
"""


class Machine:
    """Caches of its own. The precompiled headers follow the temporary folder."""

    def __init__(self, folder):
        self.folder = folder
        self.result = self.start()
        self.libraries = self.files("*.so")

    def start(self):
        settings = {"TORCHINDUCTOR_CACHE_DIR": str(self.folder / "cache"), "TMPDIR": str(self.folder)}
        done = subprocess.run(
            [sys.executable, "-c", SCRIPT], env=os.environ | settings, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    def files(self, pattern):
        return {path: path.stat().st_size for path in sorted(self.folder.rglob(pattern))}

    def kernels(self):
        """Inductor's own copies."""
        return [path for path in self.libraries if ".main" in path.name]

    def forget_regions(self):
        """So that the next start turns to Inductor's part of the cache."""
        shutil.rmtree(self.folder / "cache" / "purefit")

    def assert_recovers(self):
        assert self.start() == self.result


@pytest.fixture(scope="module")
def machine(tmp_path_factory):
    folder = tmp_path_factory.mktemp("machine")
    yield Machine(folder)
    shutil.rmtree(folder)  # a precompiled header has 150 MB


def test_damaged_libraries_are_built_again_though_their_regions_have_records(machine):
    first, second, *_ = machine.files("purefit/*.so")
    content = first.read_bytes()
    first.write_bytes(content[:4096] + bytes(len(content) - 8192) + content[-4096:])
    os.truncate(second, 0)
    # The rest are Inductor's copies, and those by which it chooses its instructions.
    for path in machine.libraries.keys() - {first, second}:
        os.truncate(path, 8192)
    machine.assert_recovers()
    assert machine.files("*.so") == machine.libraries  # another instruction set would give others


def test_a_compiler_that_outlived_its_process_cannot_spoil_the_new_library(machine):
    machine.forget_regions()
    library = machine.kernels()[0]
    (build := library.with_name(f"{library.stem}_CxxBuild")).mkdir()
    # A linker that leaves a hole, which no look at the file's ends shows, once a new start has its lock.
    lock = machine.folder / "cache" / "locks" / f"{library.name.partition('.')[0]}.lock"
    linker = f"""
import filelock, pathlib, time
library = pathlib.Path({str(library)!r})
content = library.read_bytes()
print(flush=True)
try:
    while True:
        with filelock.FileLock({str(lock)!r}, 0.2):
            pass
        time.sleep(0.05)
except filelock.Timeout:
    library.unlink(missing_ok=True)
    library.write_bytes(content[:4096] + bytes(len(content) - 8192) + content[-4096:])
"""
    with subprocess.Popen([sys.executable, "-c", linker], cwd=build, stdout=subprocess.PIPE) as orphan:
        try:
            orphan.stdout.readline()
            machine.assert_recovers()
            assert orphan.poll() == 0 and not build.exists()
        finally:
            orphan.kill()


def test_cut_headers_records_and_sources_are_no_obstacle(machine):
    for path in machine.files("*.[gp]ch"):
        os.truncate(path, 8192)
    for path in machine.files("purefit/*.json"):
        os.truncate(path, 8)
    for path in [*machine.files("*.main.cpp"), machine.kernels()[0]]:
        os.truncate(path, 0)
    machine.assert_recovers()


def test_what_a_live_process_is_building_is_left_alone_until_it_dies():
    def compile_something():
        number = int.from_bytes(os.urandom(7))  # so that it is not in the cache
        assert pf.jit(lambda x: x + number)(torch.tensor(1)) == number + 1

    compile_something()
    cache, key = (
        torch_private.cache_folders().root,
        "c" + "".join(chr(97 + n % 26) for n in os.urandom(51)),
    )
    written, build = cache / key[1:3] / f"{key}.main.o", cache / key[1:3] / f"{key}.main_CxxBuild"
    with filelock.FileLock(cache / "locks" / f"{key}.lock"):
        build.mkdir(parents=True)
        written.write_bytes(b"\x7fELF")
        compile_something()
        assert written.exists() and build.exists()
    compile_something()
    assert not written.exists() and not build.exists()
