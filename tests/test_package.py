"""purefit runs without its extras, and without being installed at all."""

import os
import re
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

import purefit as pf
from purefit.version import VERSION

# A None in `sys.modules` makes that import fail, as if the package were not installed.
WITHOUT_EXTRAS = """
import importlib, pkgutil, sys

for name in "ctranslate2 flax jax lightning matplotlib optax poutyne pyarrow scipy sklearn".split():
    sys.modules[name] = None
for name in "datasets huggingface_hub mlflow pandas tensorboard torchdata torchmetrics".split():
    sys.modules[name] = None
for name in "transformers wandb".split():
    sys.modules[name] = None

import purefit as pf
from purefit.errors import MissingExtraError
from purefit.translation import Corpus
from purefit.translation.corpus import datasets

for module in pkgutil.walk_packages(pf.__path__, "purefit."):
    if module.name != "purefit.__main__":
        importlib.import_module(module.name)

import torch

pf.fit(torch.nn.Linear(2, 1), "adam", "mse", (torch.ones(4, 2), torch.ones(4)), epochs=1, progress=False)
for feature in (
    lambda: pf.hooks.plot("curves.png"),
    lambda: pf.hooks.tensorboard("logs"),
    pf.hooks.wandb,
    pf.hooks.mlflow,
    lambda: list(Corpus(["pairs.parquet"])),
    lambda: datasets.fetch("wmt14"),
):
    try:
        feature()
    except MissingExtraError as error:
        print(error)
"""


def test_every_module_imports_and_fit_runs_without_the_extras(tmp_path):
    done = subprocess.run(
        [sys.executable, "-c", WITHOUT_EXTRAS], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    needs = [("plot", "matplotlib"), ("tensorboard", "tensorboard"), ("wandb", "wandb"), ("mlflow", "mlflow")]
    needs += [("wmt", "pyarrow"), ("wmt", "pyarrow")]
    assert done.stdout.splitlines() == [
        f"this needs purefit's {extra!r} extra: pip install {package}" for extra, package in needs
    ]


ON_ANOTHER_SYSTEM = """
import sys

sys.platform = sys.argv[1]
try:
    import purefit
except ImportError as error:
    print(error, "torch" in sys.modules)
"""


@pytest.mark.parametrize(("system", "works"), [("linux", True), ("darwin", True), ("win32", False)])
def test_another_operating_system_is_refused_at_once(system, works):
    said = subprocess.check_output([sys.executable, "-c", ON_ANOTHER_SYSTEM, system], text=True)
    assert said == "" if works else re.fullmatch(r".*Linux and macOS.*'win32'.*WSL 2 False\n", said)


NOT_INSTALLED = """
import importlib.metadata, torch, purefit as pf

assert not list(importlib.metadata.distributions(name="purefit"))
data = torch.ones(4, 2), torch.ones(4)
run = pf.fit(torch.nn.Linear(2, 1), "adam", "mse", data, epochs=1, run_dir="run", progress=False)
print(int(run.state.step))
"""


def test_it_runs_from_pythonpath_without_being_installed(tmp_path):
    (packages := tmp_path / "packages").mkdir()
    (packages / "purefit").symlink_to(Path(pf.__file__).parent)
    for path in Path(sysconfig.get_path("purelib")).iterdir():
        if "purefit" not in path.name:
            (packages / path.name).symlink_to(path)

    def run(*arguments):
        command, settings = [sys.executable, "-S", *arguments], os.environ | {"PYTHONPATH": str(packages)}
        done = subprocess.run(command, cwd=tmp_path, env=settings, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    assert VERSION in run("-m", "purefit", "--version")
    assert run("-c", NOT_INSTALLED) == "1\n"
    assert pf.checkpoint.steps(tmp_path / "run") == [1]
