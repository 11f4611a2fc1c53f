import collections
import dataclasses
from collections.abc import MutableMapping

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pack_sequence, unpack_sequence
from transformers.tokenization_utils_base import BatchEncoding
from transformers.utils import ModelOutput

import purefit as pf
from purefit._internal import nested
from purefit.errors import DataError
from tests.helpers import Graphs

Pair = collections.namedtuple("Pair", "x y")


@dataclasses.dataclass(frozen=True)
class Record:
    x: object
    y: object


@dataclasses.dataclass(slots=True)
class Slotted:
    x: object
    y: object


@dataclasses.dataclass
class Output(ModelOutput):
    x: object = None
    absent: object = None
    y: object = None


class Wrapper(MutableMapping):
    def __init__(self, **inner):
        self.inner = inner

    def __getitem__(self, name):
        return self.inner[name]

    def __setitem__(self, name, value):
        self.inner[name] = value

    def __delitem__(self, name):
        del self.inner[name]

    def __iter__(self):
        return iter(self.inner)

    def __len__(self):
        return len(self.inner)


FORMS = {
    "tuple": lambda x, y: (x, [y]),
    "dict": dict,
    "OrderedDict": collections.OrderedDict,
    "defaultdict": lambda **parts: collections.defaultdict(list, parts),
    "namedtuple": Pair,
    "dataclass": Record,
    "slots": Slotted,
    "BatchEncoding": lambda **parts: BatchEncoding(parts),
    "ModelOutput": Output,
}
every_form = pytest.mark.parametrize("make", FORMS.values(), ids=FORMS)


def values(batch):
    return [part.tolist() for part in nested.parts(batch)]


@every_form
def test_a_batch_keeps_its_form_and_is_not_changed(make):
    batch = make(x=torch.arange(3), y=np.arange(3)[::-1])
    assert nested.batch_size(batch) == 3
    results = [
        (nested.map_tensors(torch.neg, batch), [[0, -1, -2], [-2, -1, 0]]),
        (nested.take(batch, torch.tensor([2, 0]), 3), [[2, 0], [0, 2]]),
        (nested.concatenate([batch, batch]), [[0, 1, 2] * 2, [2, 1, 0] * 2]),
        (nested.to_numpy(batch), [[0, 1, 2], [2, 1, 0]]),
    ]
    for result, expected in results:
        assert type(result) is type(batch) and values(result) == expected
        assert not hasattr(result, "x") or result.x.tolist() == expected[0]
    assert all(isinstance(part, np.ndarray) for part in nested.parts(results[-1][0]))
    assert values(batch) == [[0, 1, 2], [2, 1, 0]]


def test_a_mapping_of_the_users_own_is_not_changed():
    batch = Wrapper(x=torch.arange(3))
    assert values(nested.take(batch, torch.tensor([1]), 3)) == [[1]] and values(batch) == [[0, 1, 2]]


def test_text_follows_its_rows_and_scalars_stay():
    batch = {"x": torch.arange(3), "text": ["a", "b", "c"], "tags": ["t"], "scale": torch.tensor(2), "n": 7}
    assert nested.batch_size(batch) == nested.batch_size(batch["text"]) == 3
    taken = nested.take(batch | {"table": torch.arange(2)}, torch.tensor([2]), 3)
    assert taken.pop("table").tolist() == [0, 1]
    assert taken == batch | {"x": torch.tensor([2]), "text": ["c"]}
    joined = nested.concatenate([batch, taken])
    assert joined["text"] == ["a", "b", "c", "c"] and joined["n"] == [7, 7]


def test_packed_sequences():
    packed = pack_sequence([torch.tensor(x) for x in ([1], [2, 3, 4], [5, 6])], enforce_sorted=False)
    assert nested.batch_size((packed, torch.zeros(3))) == 3
    joined = nested.concatenate(
        [nested.map_tensors(torch.neg, packed), nested.take(packed, torch.tensor([2, 0]), 3)]
    )
    assert values(unpack_sequence(joined)) == [[-1], [-2, -3, -4], [-5, -6], [5, 6], [1]]


@pytest.mark.parametrize(
    ("batch", "message"), [((torch.zeros(3), np.zeros(2)), r"\[2, 3\].*count="), ({"n": 1}, "no tensor")]
)
def test_an_unclear_size_is_asked_for(batch, message):
    with pytest.raises(DataError, match=message):
        nested.batch_size(batch)


@pytest.mark.parametrize(
    ("batches", "message"),
    [([torch.zeros(1, 2), torch.zeros(1, 3)], "pad them"), ([[1, 2], [3]], "lists differ in length")],
)
def test_what_cannot_be_joined_is_named(batches, message):
    with pytest.raises(DataError, match=message):
        nested.concatenate(batches)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "array", [np.arange(3)[::-1][:1], np.arange(3, dtype=">i2"), np.broadcast_to(1, 3), np.array(2.0)]
)
def test_arrays_that_torch_refuses_become_tensors(array):
    assert nested.map_tensors(torch.clone, array).tolist() == array.tolist()


def test_bf16_becomes_float32_in_numpy():
    assert nested.to_numpy(torch.ones(1, dtype=torch.bfloat16, requires_grad=True)).dtype == np.float32


@every_form
def test_a_batch_of_any_form_can_be_compiled(make):
    def mean(batch):
        doubled = nested.map_tensors(lambda x: 2 * x, (batch, ["text"], 1.5))
        return sum(part.sum() for part in nested.parts(doubled[0])) / nested.batch_size(batch)

    jitted = pf.jit(mean, backend=(graphs := Graphs()))
    results = [jitted(make(x=torch.ones(3) * value, y=np.ones(3))).item() for value in (1, 2)]
    assert (results, len(graphs)) == ([4, 6], 1)


def test_a_compiled_copy_has_the_attributes_that_are_no_fields():
    @dataclasses.dataclass
    class Scaled:
        x: object
        scale = 1

        def __post_init__(self):
            self.scale = 3

    def total(given):
        copies = nested.map_tensors(torch.neg, [given, Scaled(given.x)])
        return sum(one.x * one.scale for one in copies) + given.x

    assert pf.jit(total, backend="eager")(Scaled(torch.ones(()))) == -5


def test_a_packed_sequences_order_moves_with_its_data():
    packed = pack_sequence([torch.ones(1), torch.ones(2)], enforce_sorted=False)
    moved = nested.to_device(packed, torch.device("meta"))
    assert [part.device.type for part in moved] == ["meta", "cpu", "meta", "meta"]
