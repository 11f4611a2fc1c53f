"""A plain install needs none of the extras, and a feature that needs one says what to install."""

import subprocess
import sys

# A None in `sys.modules` makes that import fail, as if the package were not installed.
WITHOUT_EXTRAS = """
import importlib, pkgutil, sys

for name in "ctranslate2 flax jax lightning matplotlib optax poutyne pyarrow scipy sklearn".split():
    sys.modules[name] = None
for name in "huggingface_hub tensorboard torchdata torchmetrics transformers".split():
    sys.modules[name] = None

import purefit as pf
from purefit.errors import MissingExtraError
from purefit.translation import Corpus, datasets

for module in pkgutil.walk_packages(pf.__path__, "purefit."):
    if module.name != "purefit.__main__":
        importlib.import_module(module.name)

import torch

pf.fit(torch.nn.Linear(2, 1), "adam", "mse", (torch.ones(4, 2), torch.ones(4)), epochs=1, progress=False)
for feature in (
    lambda: pf.hooks.plot("curves.png"),
    lambda: pf.hooks.tensorboard("logs"),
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
    needs = [("plot", "matplotlib"), ("tensorboard", "tensorboard"), ("wmt", "pyarrow"), ("wmt", "pyarrow")]
    assert done.stdout.splitlines() == [
        f"this needs purefit's {extra!r} extra: pip install {package}" for extra, package in needs
    ]
