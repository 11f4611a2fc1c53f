"""Triton's kernels with no GPU. torch's builds for CUDA bring Triton, as `make test-torch` installs one."""

import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.module import attention_cases

pytestmark = [
    pytest.mark.inductor,
    pytest.mark.skipif(importlib.util.find_spec("triton") is None, reason="needs Triton"),
]


def without_a_gpu(command, **settings):
    program = [sys.executable, "-m", "tests.compiler.cuda.without_a_gpu", command]
    done = subprocess.run(
        program, cwd=Path(__file__).parents[3], env=os.environ | settings, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def test_the_attention_kernels_give_what_explicit_scores_do():
    pytest.importorskip("triton", "3.8", reason="the interpreter of earlier ones fails on today's NumPy")
    errors = without_a_gpu("interpret", TRITON_INTERPRET="1")
    assert list(errors) == ["self-check", *attention_cases.CASES]
    assert {name: error for name, error in errors.items() if not error < 1e-5} == {}


@pytest.fixture(scope="module")
def built():
    return without_a_gpu("compile", TORCHINDUCTOR_COMPILE_THREADS="1")


def test_the_attention_kernels_compile_to_fit_any_gpu_and_add_in_a_fixed_order(built):
    assert len(built["attention"]) == 3
    assert all(shared <= 99 * 2**10 and not has_atomics for shared, has_atomics in built["attention"])


def test_a_uniform_draw_is_rounded_twice_as_on_the_cpu(built):
    assert built["uniform"] == ["mul", "mul", "add"]


def test_the_moving_average_of_a_leaf_is_one_launch(built):
    assert built["launches of the average"] == 1
