import pytest
import torch

import purefit as pf


@pytest.mark.inductor
def test_inline_functions_are_within_a_few_units_of_float64s_and_keep_their_special_values():
    def functions(x):
        return x.exp(), x.tanh(), x.sigmoid(), x.erf()

    sizes = torch.logspace(-30, 1.9, 20_000)
    special = torch.tensor([0, 0.3, 89, 200, 1e30, torch.inf, torch.nan])
    x = torch.cat([sizes, -sizes, special, -special])
    *relative, erf = zip(
        pf.jit(functions)(x), pf.tree.cast(functions(x.double()), torch.float32), strict=True
    )
    for found, exact in relative:
        torch.testing.assert_close(found, exact, rtol=1e-6, atol=1e-37, equal_nan=True)
    torch.testing.assert_close(*erf, rtol=0, atol=1e-6, equal_nan=True)
    assert not pf.jit(functions)(x)[1].equal(x.tanh())  # or torch's own kernel has run
