import pytest
import torch

import purefit as pf
from purefit.jit import passes
from purefit.nn import products
from tests.helpers import assert_close, assert_identical


@pytest.mark.inductor
@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_products_by_onednn_equal_torchs_in_every_layout(monkeypatch):
    def multiply(x, weight, bias, wide):
        linear, by_rows = torch.addmm(bias, x, weight.T), torch.addmm(wide, x, weight.T)
        return (
            linear,
            by_rows,
            wide @ weight,
            wide.T @ x,
            x.T @ wide,
            x[:, ::2] @ weight[::2, :64].T,
            x[:2] @ weight.T,
        )

    keys = pf.random.split(pf.random.key(0), 4)
    args = [
        pf.random.normal(*pair) for pair in zip(keys, [(256, 128), (320, 128), 320, (256, 320)], strict=True)
    ]
    monkeypatch.setattr(products, "ONEDNN_IS_FASTER", True)
    monkeypatch.setattr(passes, "options", passes.options.__wrapped__)
    jitted = pf.jit(multiply)
    first = jitted(*args)
    with torch.profiler.profile() as profile:
        assert_identical(jitted(*args), first)
    assert sum(event.name == "mkldnn::_linear_pointwise" for event in profile.events()) == 5
    assert_close(first, multiply(*args), 1e-4)
