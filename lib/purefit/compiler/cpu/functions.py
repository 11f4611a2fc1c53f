"""The exponential and its kin, as arithmetic that stays inside a generated loop.

Inductor would call SLEEF for each vector, which takes three times as long. These are within a few units of
float32's last place. The error function has torch's own formula, whose error is absolute.
"""

import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten
_TANH = (62 / 2835, -17 / 315, 2 / 15, -1 / 3, 1)  # Taylor's series, over x and in x²
_ERF = (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)  # Abramowitz and Stegun, 7.1.26


def with_inline_exponentials(kernel: str) -> str:
    """ATen's inline one turns NaN into a number. The maximum brings it back, and changes nothing else."""
    return re.sub(r"\b(tmp\d+(?:\.neg\(\))?)\.exp\(\)", r"at::vec::maximum(\1.exp_u20(), \1)", kernel)


def _polynomial(coefficients: tuple[float, ...], x: Tensor) -> Tensor:
    result = coefficients[0] * x + coefficients[1]
    for coefficient in coefficients[2:]:
        result = result * x + coefficient
    return result


def _tanh(x: Tensor) -> Any:
    if x.dtype != torch.float32:
        return NotImplemented
    square = x * x  # near zero, the difference below would cancel its own digits
    return torch.where(square < 0.09, x * _polynomial(_TANH, square), 1 - 2 / ((2 * x).exp() + 1))


def _erf(x: Tensor) -> Any:
    if x.dtype != torch.float32:
        return NotImplemented
    ratio = (1 + 0.3275911 * x.abs()).reciprocal()
    size = 1 - _polynomial(_ERF, ratio) * ratio * (-x * x).exp()
    return torch.where(x < 0, -size, size)


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {aten.tanh.default: _tanh, aten.erf.default: _erf}
