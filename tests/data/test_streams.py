import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info
from torchdata.stateful_dataloader import StatefulDataLoader

import purefit as pf
from purefit import distributed
from purefit.data.source import Position
from purefit.errors import DataError
from tests.data.runs import Augmented, assert_resumes, noise, on_ranks, seen, shares


class Rewinding(IterableDataset):
    def __init__(self, size=5):
        self.size, self.place, self.passes, self.read = size, 0, 0, 0

    def __iter__(self):
        while self.place < self.size:
            self.place, self.read = self.place + 1, self.read + 1
            yield 10 * self.passes + self.place
        self.place, self.passes = 0, self.passes + 1

    def state_dict(self):
        return {"place": self.place, "passes": self.passes}

    def load_state_dict(self, state):
        vars(self).update(state)


class NoisyRewinding(Rewinding):
    def __iter__(self):
        return (torch.tensor([number, *noise()]) for number in super().__iter__())


class Reshuffling:
    def __init__(self, seed=0):
        self.rng = np.random.default_rng(seed)

    def __iter__(self):
        return iter(self.rng.permutation(6).reshape(3, 2))


class SplitAmongWorkers(IterableDataset):
    def __iter__(self):
        worker = get_worker_info()
        return (torch.tensor([number, *noise()]) for number in range(worker.id, 4, worker.num_workers))


STREAMS = {
    "generator": lambda: (noise() for _ in range(20)),
    "own generator": Reshuffling,
    "state": lambda: Rewinding(3),
    "state in a loader": lambda: DataLoader(NoisyRewinding(6), 2),
    "state in a loader, short last batch": lambda: DataLoader(NoisyRewinding(), 2),
    "state in a loader, drop_last": lambda: DataLoader(NoisyRewinding(7), 2, drop_last=True),
    "torchdata": lambda: StatefulDataLoader(Augmented(), 3, shuffle=True),
    "torchdata, iterable": lambda: StatefulDataLoader(NoisyRewinding(), 2),
    "list": lambda: [1, "two", {"three": 3.0}],
    "arrays": lambda: pf.data.batches(torch.arange(5), 2),
}
WITH_WORKERS = {
    "iterable": lambda: DataLoader(SplitAmongWorkers(), 2, num_workers=2),
    "persistent": lambda: DataLoader(SplitAmongWorkers(), 2, num_workers=1, persistent_workers=True),
    "torchdata": lambda: StatefulDataLoader(range(4), 2, shuffle=True, num_workers=1),
}


@pytest.mark.parametrize("micro_batches", [None, 2])
@pytest.mark.parametrize("make", STREAMS.values(), ids=STREAMS)
def test_a_stream_resumes_at_every_step(make, micro_batches, tmp_path):
    whole = assert_resumes(make, 5 if micro_batches else 7, tmp_path, micro_batches=micro_batches)
    assert seen(make(), 5, start=3, micro_batches=micro_batches) == whole[3:5]


@pytest.mark.parametrize("make", WITH_WORKERS.values(), ids=WITH_WORKERS)
def test_a_stream_with_workers_resumes_at_every_step(make, tmp_path):
    assert_resumes(make, 4, tmp_path)


def test_torchdata_shuffles_by_the_runs_seed_and_anew_each_epoch():
    first, other = (seen(StatefulDataLoader(range(9), 9, shuffle=True), 2, seed=seed) for seed in (0, 1))
    assert first[0] != first[1] and first != other


@pytest.mark.parametrize("wrap", [lambda stream: stream, DataLoader, StatefulDataLoader])
def test_a_stream_with_a_state_is_not_read_again(wrap, tmp_path):
    seen(wrap(Rewinding(100)), 50, tmp_path)
    assert np.ravel(seen(wrap(stream := Rewinding(100)), 51, tmp_path)).tolist() == [51]
    assert stream.read <= 2


@pytest.mark.parametrize("changed", [lambda: Reshuffling(1), lambda: iter([])])
def test_a_changed_stream_is_refused(changed, tmp_path):
    seen(Reshuffling(), 2, tmp_path)
    with pytest.raises(DataError, match="batch 2 of the stream is not the one"):
        seen(changed(), 3, tmp_path)


@pytest.mark.parametrize("make", [STREAMS["generator"], lambda: range(5)])
def test_a_second_call_goes_on_in_the_middle_of_an_epoch(make):
    stream = make()
    assert seen(stream, 2) + seen(stream, 7, start=2, position=Position(0, 2)) == seen(make(), 7)


def test_an_epochs_last_window_is_short():
    assert seen(range(3), 3, micro_batches=2) == [[0, 1], [2], [0, 1]]


def test_a_spent_generator_says_so():
    with pytest.raises(DataError, match="epoch 2: a generator can be read only once"):
        seen(iter([1, 2]), 3)


def test_no_batch_is_read_before_its_step_is_due():
    stream = Rewinding(9)
    states = pf.train(lambda state, batch: (state, {"read": stream.read}), torch.zeros(()), stream, 3)
    assert [logs["read"] for _, logs in states] == [1, 2, 3] and stream.read == 3


def refilling(wrap):
    array = np.zeros(2)
    for number in range(4):
        array[:] = number
        yield wrap(array)


@pytest.mark.parametrize("micro_batches", [None, 2])
@pytest.mark.parametrize("wrap", [np.asarray, torch.from_numpy, lambda x: {"x": [x[::-1]]}])
def test_a_generator_may_refill_one_array(wrap, micro_batches, tmp_path):
    for folder in (None, tmp_path):
        states = pf.train(
            lambda state, batch: (state + 1, batch),
            torch.zeros(()),
            refilling(wrap),
            None,
            folder,
            micro_batches=micro_batches,
        )
        assert [int(x[0]) for x in pf.tree.leaves([batch for _, batch in states])] == [0, 1, 2, 3]


def test_predictions_keep_their_targets_from_a_generator_that_refills_one_array():
    found = list(pf.predictions(torch.nn.Identity(), refilling(lambda x: (x, x)), has_targets=True))
    assert [int(one.target[0]) for one in found] == [0, 1, 2, 3]


class Rollouts(IterableDataset):
    """Each example is the newest state."""

    newest = 0

    def __iter__(self):
        return iter(lambda: float(self.newest), None)

    def __getitem__(self, index):
        return float(self.newest)


class StatefulRollouts(Rollouts):
    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass


class IndexedRollouts(Dataset):
    newest, __getitem__ = 0, Rollouts.__getitem__

    def __len__(self):
        return 6


@pytest.mark.parametrize("saved", [False, True])
@pytest.mark.parametrize(
    ("kind", "batched"),
    [
        (Rollouts, lambda source: map(torch.tensor, source)),
        (Rollouts, lambda source: DataLoader(source, 2)),
        (StatefulRollouts, lambda source: DataLoader(source, 2)),
        (IndexedRollouts, lambda source: DataLoader(source, 2)),
        (IndexedRollouts, lambda source: pf.data.Batches(lambda *_: torch.tensor(source[0]), 3)),
    ],
)
def test_a_batch_is_made_from_the_last_yielded_state(kind, batched, saved, tmp_path):
    source, found = kind(), []
    step = lambda state, batch: (state + 1, batch.mean())  # noqa: E731
    for state, logs in pf.train(step, torch.zeros(()), batched(source), 5, tmp_path if saved else None):
        source.newest = state
        found.append(int(logs))
    assert found == [0, 1, 2, 3, 4]


def test_a_batch_of_fit_is_made_after_the_hooks_before_it():
    told, found = {}, []

    class Following:
        def __iter__(self):
            return (
                (torch.tensor([[told["epoch"], told.get("step", 0.0)]]), torch.zeros(1)) for _ in range(2)
            )

    def hook(event):
        if isinstance(event, pf.hooks.EpochStart):
            told["epoch"] = float(event.epoch)
        elif isinstance(event, pf.hooks.BatchEnd):
            told["step"] = event.step
        elif isinstance(event, pf.hooks.BatchStart):
            found.extend(event.batch[0].tolist())

    pf.fit(torch.nn.Linear(2, 1), "sgd", "mse", Following(), epochs=2, hooks=[hook], progress=False)
    assert found == [[1, 0], [1, 1], [2, 2], [2, 3]]


def test_a_stream_is_shared_among_ranks(monkeypatch):
    found = on_ranks(monkeypatch, 2, lambda: shares(iter([(torch.arange(3), ["a", "b", "c"])]))[0].batch)
    assert [(x.tolist(), text) for x, text in found] == [([0, 1], ["a", "b"]), ([2], ["c"])]


def test_ranks_with_different_streams_are_refused(monkeypatch):
    monkeypatch.setattr(distributed, "gather", lambda own: [own, own and pf.data.fingerprint(torch.ones(2))])
    on_ranks(monkeypatch, 2, lambda: shares(iter([torch.ones(2)])))
    with pytest.raises(DataError, match="ranks read different batches"):
        on_ranks(monkeypatch, 2, lambda: shares(iter([torch.zeros(2)])))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_batches_arrive_as_tensors_on_the_states_device(device):
    batch = {"x": np.arange(3.0)[::-1], "y": [torch.arange(3)], "names": ["a", "b", "c"]}
    [(_, found)] = pf.train(lambda state, batch: (state, batch), torch.zeros((), device=device), [batch])
    assert found["x"].device.type == found["y"][0].device.type == device
    assert found["x"].tolist() == [2, 1, 0] and found["names"] == batch["names"]


def test_a_data_set_may_refill_one_array_for_each_example():
    class Refilling(torch.utils.data.IterableDataset):
        def __iter__(self):
            row = torch.zeros(1)
            return (row.fill_(number) for number in range(6))

    assert pf.predict(torch.nn.Identity(), Refilling(), batch_size=4).flatten().tolist() == list(range(6))
