import json
import random

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import purefit as pf
from purefit.checkpoint import plain
from purefit.errors import CheckpointError

DTYPES = st.sampled_from(["bool", "uint8", "uint32", "int64", "float16", "float64", "complex64"]).map(
    np.dtype
)
ARRAYS = arrays.arrays(DTYPES, arrays.array_shapes(min_dims=0, min_side=0, max_side=3))
NAMES = (
    st.none() | st.booleans() | st.integers() | st.text() | st.binary() | st.sampled_from(["dict", "tensor"])
)
LEAVES = NAMES | st.floats() | ARRAYS | ARRAYS.map(torch.tensor) | DTYPES.flatmap(arrays.from_dtype)
VALUES = st.recursive(
    LEAVES,
    lambda inner: (
        st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(NAMES | st.tuples(NAMES), inner)
    ),
    max_leaves=8,
)


def spelled_out(value):
    if isinstance(value, (dict, list, tuple)):
        return type(value), [spelled_out(x) for x in (value.items() if isinstance(value, dict) else value)]
    if hasattr(value, "dtype"):
        return type(value), value.dtype, value.shape, repr(value.tolist())
    return type(value), repr(value)


def round_trip(value):
    tensors = []
    text = json.dumps(plain.encode(value, tensors), allow_nan=False, sort_keys=True)
    return plain.decode(json.loads(text), tensors)


@given(VALUES)
def test_plain_data_comes_back_with_its_types_and_order(value):
    assert spelled_out(round_trip(value)) == spelled_out(value)


def test_the_states_of_generators_survive_the_disk(tmp_path):
    states = [random.getstate(), np.random.get_state(), np.random.default_rng(0).bit_generator.state]
    states += [torch.get_rng_state(), b"", np.arange(6).reshape(2, 3).T[::-1], float("-inf")]
    pf.checkpoint.save(tmp_path, 1, {}, extras=states)
    assert spelled_out(pf.checkpoint.read(tmp_path).extras) == spelled_out(states)


def test_a_big_endian_array_keeps_its_values():
    assert round_trip(np.arange(3, dtype=">i4")).tolist() == [0, 1, 2]


def test_what_would_need_pickle_is_named():
    with pytest.raises(CheckpointError, match="cannot save a set"):
        plain.encode({"seen": [{1}]}, [])
