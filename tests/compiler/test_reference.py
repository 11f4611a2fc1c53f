"""Generated code is compared with ATen, so that a compiler's bug costs speed and never a result."""

import logging

import pytest
import torch

import purefit as pf
from purefit.compiler import inductor
from purefit.compiler.cpu import codegen
from tests.helpers import assert_close
from tests.module.common import normal

pytestmark = pytest.mark.inductor
X = normal(50, 40).float()


@pytest.fixture
def rejected(tmp_path, monkeypatch, caplog):
    """Keeps the verdicts of this test out of the shared cache. Gives the log."""
    monkeypatch.setattr(inductor, "folder", lambda: tmp_path)
    caplog.set_level(logging.INFO, "purefit.compiler")
    return caplog


def fn(x):
    return (x.sin() + 1) @ (x.T * 2).cos()


def wrong_in_one_corner(x):
    corner = (torch.arange(50)[:, None] == 49) & (torch.arange(40) == 39)
    return torch.where(corner, 0, (x - torch.pi / 2).cos())


@pytest.mark.parametrize(
    ("fault", "message"), [(wrong_in_one_corner, "disagrees with ATen"), (lambda x: 1 / 0, "Inductor fails")]
)
def test_a_region_that_inductor_gets_wrong_runs_as_aten_also_from_the_cache(
    rejected, monkeypatch, fault, message
):
    monkeypatch.setitem(codegen._DECOMPOSITIONS, torch.ops.aten.sin.default, fault)  # noqa: SLF001
    for _ in range(2):
        assert_close(pf.jit(fn)(X), fn(X), 1e-4)
    assert [message in record.message for record in rejected.records] == [True]


def test_code_that_does_not_compile_costs_only_its_own_region(rejected, monkeypatch):
    def spoilt(name, graph):
        source = generate(name, graph)
        return source._replace(text=source.text.replace(".sin()", ".no_such_method()"))

    generate = codegen.generate
    monkeypatch.setattr(codegen, "generate", spoilt)
    assert_close(pf.jit(fn)(X), fn(X), 1e-4)
    verdicts = sorted(b"null" in path.read_bytes() for path in inductor.folder().glob("*.json"))
    assert verdicts.count(True) == 1 and len(verdicts) > 1


def test_a_whole_program_is_compared_too(monkeypatch):
    monkeypatch.setattr(
        torch, "compile", lambda forward, **options: lambda *inputs: [forward(*inputs)[0] * 1.01]
    )
    assert_close(pf.jit(fn, by_layer=False)(X), fn(X), 1e-4)


def test_sound_code_is_accepted_in_every_precision(rejected):
    def norm(x):
        y = torch.nn.functional.layer_norm(x * 3, (40,)).softmax(-1)
        return y, y.log().sum(), y.argmax(1)

    for dtype in (torch.float64, torch.float32, torch.bfloat16):
        pf.jit(norm)(X.to(dtype))
    assert not rejected.records
