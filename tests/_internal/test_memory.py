import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st

from purefit._internal import memory

WRITES = [
    lambda x: x.add_(1),
    lambda x: x.data.mul_(2),
    lambda x: x[3:].zero_(),
    lambda x: np.negative(x.numpy(), out=x.numpy()),
    lambda x: torch.add(x, 3, out=x),
]


@given(st.lists(st.tuples(st.integers(0, 9), st.integers(-3, len(WRITES) - 1)), max_size=20))
def test_lazy_copies_behave_as_copies_do(actions):
    lazy, plain = [torch.arange(8.0)], [torch.arange(8.0)]
    for index, action in actions:
        index %= len(lazy)
        if action < 0:
            lazy.append(memory.clone(lazy[index]))
            plain.append(plain[index].clone())
        else:
            WRITES[action](lazy[index]), WRITES[action](plain[index])
    assert torch.stack(lazy).equal(torch.stack(plain))


def test_reading_by_address_keeps_the_memory_shared_and_alive():
    x = torch.arange(1000.0)
    copy = memory.clone(x)
    alias = memory.for_reading(copy[10:])
    assert alias.numpy()[0] == 10 and memory.is_shared(x, copy)
    x.zero_(), copy.zero_()
    assert not memory.is_shared(x, copy) and alias.equal(torch.arange(10.0, 1000))


@pytest.mark.parametrize(
    "make", [torch.Tensor.share_memory_, lambda x: torch.from_numpy(x.numpy()), lambda x: x[:4]]
)
def test_memory_that_others_can_write_to_is_copied_at_once(make):
    x = make(torch.ones(8))
    assert not memory.is_shared(x, copy := memory.clone(x)) and copy.equal(x)


def test_a_mapped_tensor_keeps_its_values_when_its_pages_are_given_back(tmp_path):
    safetensors.torch.save_file({"x": torch.arange(10.0**5)}, tmp_path / "file")
    x = safetensors.torch.load_file(tmp_path / "file")["x"]
    x[5000] = -1
    assert memory.moved(x).equal(x) and (x[5000], x[9000]) == (-1, 9000)


def test_same_bits():
    x = torch.tensor([0.0, torch.nan])
    assert memory.same_bits(x, x.clone()) and not memory.same_bits(x[:1], -x[:1])
