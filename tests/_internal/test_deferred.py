"""A deferred tensor means what its values would, and keeps none of them."""

import weakref

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

import purefit as pf
from purefit._internal.deferred import Deferred, deferred
from tests.helpers import assert_identical

VALUES = pf.random.normal(pf.random.key(0), (4, 6), dtype=torch.float64)
OPERATIONS = {
    "transpose": lambda x: x.transpose(0, -1),
    "flatten": lambda x: x.reshape(-1),
    "slice": lambda x: x[..., ::2],
    "chunk": lambda x: x.chunk(2)[-1],
    "unsqueeze": lambda x: x[None],
    "expand": lambda x: x.expand(2, *x.shape),
    "clone": torch.clone,
    "contiguous": lambda x: x.contiguous(),
    "cast": lambda x: x.float(),
    "scale a copy": lambda x: x.clone().mul_(3),
    "write to a part of a copy": lambda x: (copy := x.clone(), copy[..., :1].zero_())[0],
    "write after a copy": lambda x: (first := x.clone(), first.clone(), first.neg_())[1],
    "compute": torch.sin,
}


def stand_in(fetch=VALUES.clone):
    return deferred("w", tuple(VALUES.shape), VALUES, fetch)


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(sorted(OPERATIONS)), max_size=5))
def test_any_chain_of_operations_gives_the_same_values_layout_and_gradient(names):
    def outcome(leaf):
        x = leaf.requires_grad_()
        for name in names:
            x = OPERATIONS[name](x)
        return x.shape, x.stride(), (x + 0).detach(), torch.autograd.grad(x.square().sum(), leaf)

    assert_identical(outcome(stand_in()), outcome(VALUES.clone()))


@pytest.mark.parametrize("casts", [False, True])
def test_autograd_saves_no_values_and_fetches_them_again(casts):
    fetched = []

    def fetch():
        fetched.append(weakref.ref((values := VALUES.clone()).untyped_storage()))
        return values

    x = torch.ones(2, 6, dtype=torch.float32 if casts else torch.float64, requires_grad=True)
    total = functional.linear(x, stand_in(fetch).to(x.dtype)).sum()
    assert [one() for one in fetched] == [None]
    assert torch.autograd.grad(total, x)[0].allclose(VALUES.sum(0).to(x.dtype)) and len(fetched) == 2


@pytest.mark.parametrize(
    "write", [lambda x: x.mul_(2), lambda x: x.data[0].zero_(), lambda x: torch.neg(x, out=x)]
)
def test_a_write_to_the_weight_itself_is_refused(write):
    with pytest.raises(pf.ConfigError, match="writes to w, which is sharded"):
        write(stand_in())


def test_a_trace_records_the_fetching_and_nothing_of_the_stand_in():
    def fn(x):
        weight = deferred("w", (4, 6), x, x.sin).T
        assert isinstance(weight, Deferred)
        return weight + 1

    assert_identical(pf.jit(fn, backend="aot_eager")(VALUES), VALUES.sin().T + 1)
    assert [name.split(".")[1] for name in pf.trace(fn, VALUES).operations] == ["sin", "permute", "add"]
