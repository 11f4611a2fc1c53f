import pytest
import torch

import purefit as pf
from tests.helpers import assert_close, examples, problem, squared_error


def test_bf16_computes_products_in_bf16_and_keeps_the_state_in_fp32():
    seen = []

    def loss_fn(params, buffers, batch, key):
        seen.append(pf.nn.linear(params["hidden"], batch[0]).dtype)
        return squared_error(params, buffers, batch, key)

    batch, results = examples(300, dtype=torch.float32), {}
    for precision in ("fp32", "bf16"):
        step, state = problem(pf.with_precision(loss_fn, precision), dtype=torch.float32)
        results[precision] = step(state, batch)
    assert seen == [torch.float32, torch.bfloat16]
    assert {leaf.dtype for leaf in pf.tree.leaves(results["bf16"][0])} == {torch.float32, torch.int64}
    assert results["bf16"][1]["loss"] != results["fp32"][1]["loss"]
    assert_close(results["bf16"][1], results["fp32"][1], 2e-2)
    assert not torch.is_autocast_enabled("cpu")


def test_fp16_is_refused():
    with pytest.raises(ValueError, match="'fp16'"):
        pf.with_precision(squared_error, "fp16")
