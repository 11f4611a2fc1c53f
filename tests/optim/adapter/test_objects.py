"""Objects come back whole from JSON and tensors."""

import collections
import json
import types

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from purefit.optim.adapter import objects

CPU = torch.device("cpu")
KEYS = st.integers() | st.text(max_size=3) | st.tuples(st.booleans(), st.none())
VALUES = st.recursive(
    KEYS
    | st.floats()
    | st.binary(max_size=3)
    | st.complex_numbers()
    | st.floats(width=32).map(np.float32)
    | st.floats(width=32).map(torch.tensor)
    | st.lists(st.integers(0, 9), max_size=2).map(np.array)
    | st.lists(st.floats(width=32), max_size=2).map(torch.tensor)
    | st.sampled_from([len, torch.float16, CPU, torch.Size([2]), {1}]),
    lambda inner: (
        st.lists(inner, max_size=3).flatmap(lambda x: st.sampled_from([x, tuple(x), collections.deque(x, 3)]))
        | st.dictionaries(KEYS, inner, max_size=3)
        | st.dictionaries(KEYS, inner, max_size=3).map(lambda x: collections.defaultdict(list, x))
        | inner.map(lambda x: types.SimpleNamespace(value=x))
    ),
)


def again(value):
    constants = []
    layout, tensors = objects.take_apart(value, {}, constants, CPU)
    return objects.put_together(objects.Parts(json.loads(json.dumps(layout)), tensors), {}, constants, CPU)


@given(VALUES)
def test_any_value_comes_back(value):
    assert repr(again(value)) == repr(value)


def test_shared_parts_cycles_and_methods_refer_to_the_copy():
    class Node:
        def itself(self):
            return self

    node = Node()
    node.one = node.other = [node, torch.Generator().manual_seed(1)]
    node.method = node.itself
    copy = again(node)
    assert copy.one is copy.other and copy.one[0] is copy.method() is copy is not node
    assert torch.rand(1, generator=copy.one[1]) == torch.rand(1, generator=node.one[1])
