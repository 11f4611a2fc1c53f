import random

import numpy as np
import pytest
import torch
from torch.utils import data
from torch.utils.data import BatchSampler, DataLoader, RandomSampler

import purefit as pf
from purefit.data import kinds
from purefit.distributed import Filler
from purefit.errors import DataError, RunFolderError
from tests.data.runs import Augmented, assert_resumes, on_ranks, plain, seen, shares

NUMBERS = list(range(7))


def generator(seed=3):
    return torch.Generator().manual_seed(seed)


class Subclass(DataLoader):
    def __init__(self, size):
        super().__init__(Augmented(), size, shuffle=True)


class Doubling(Subclass):
    def __iter__(self):
        return (2 * batch for batch in super().__iter__())


class NumpyOrder:
    def __len__(self):
        return 7

    def __iter__(self):
        return iter(np.random.permutation(7))


class Buckets:
    def __len__(self):
        return 3

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter(np.split(np.random.default_rng(self.epoch).permutation(7), [1, 5]))


class Unsized:
    def __iter__(self):
        return iter(torch.randperm(7).split(3))


FORMS = {
    "shuffle": lambda: DataLoader(Augmented(), 3, shuffle=True),
    "generator": lambda: DataLoader(Augmented(), 3, shuffle=True, generator=generator()),
    "subclass": lambda: Subclass(3),
    "own __iter__": lambda: Doubling(3),
    "weighted": lambda: DataLoader(Augmented(), 3, sampler=data.WeightedRandomSampler([1.0] * 7, 7)),
    "subset": lambda: DataLoader(Augmented(), 2, sampler=data.SubsetRandomSampler(torch.arange(1, 6))),
    "Subset": lambda: DataLoader(data.Subset(Augmented(), [6, 4, 3, 2, 0]), 2, shuffle=True),
    "sampler": lambda: DataLoader(Augmented(), 3, sampler=NumpyOrder()),
    "batch sampler": lambda: DataLoader(Augmented(), batch_sampler=Buckets()),
    "unsized batch sampler": lambda: DataLoader(Augmented(), batch_sampler=Unsized()),
    "drop_last": lambda: DataLoader(Augmented(), 2, shuffle=True, drop_last=True),
    "no batch_size": lambda: DataLoader(
        torch.arange(7)[:, None],
        None,
        sampler=BatchSampler(RandomSampler(NUMBERS, generator=generator()), 3, False),
    ),
}
every_form = pytest.mark.parametrize("make", FORMS.values(), ids=FORMS)


@every_form
def test_a_loader_resumes_at_every_step_with_a_new_order_each_epoch(make, tmp_path):
    whole = assert_resumes(make, 6, tmp_path)
    order = [[row[0] for row in batch] for batch in whole]
    assert order[:3] != order[3:]
    assert seen(make(), 6, seed=1) != whole


@every_form
@pytest.mark.parametrize("ranks", [2, 4])
def test_the_ranks_shares_make_up_the_batches_of_one_process(make, ranks, monkeypatch):
    by_rank = on_ranks(monkeypatch, ranks, lambda: [share.batch for share in shares(make())])
    real = ([part for part in parts if not isinstance(part, Filler)] for parts in zip(*by_rank, strict=True))
    assert [torch.cat(parts).tolist() for parts in real] == seen(make())


@every_form
def test_the_loader_and_the_global_generators_are_left_as_they_were(make, tmp_path):
    def states():
        own = loader.generator and loader.generator.get_state()
        return plain([torch.get_rng_state(), np.random.get_state(), random.getstate(), own])

    loader = make()
    before, settings = states(), dict(vars(loader))
    first = seen(loader, 4, tmp_path)
    assert states() == before and vars(loader) == settings
    assert seen(loader, 4) == first


def test_the_seed_of_the_users_generator_counts():
    one, other = (seen(DataLoader(NUMBERS, 7, shuffle=True, generator=generator(n))) for n in (1, 2))
    assert one != other


def test_settings_are_kept():
    assert seen(DataLoader(NUMBERS, 3, drop_last=True, collate_fn=sum), 3) == [3, 12, 3]
    weighted = data.WeightedRandomSampler([0, 0, 1, 0, 0, 0, 0], 3)
    assert seen(DataLoader(NUMBERS, 2, sampler=weighted)) == [[2, 2], [2]]


def test_augmentation_differs_by_epoch_and_example_and_not_by_workers(tmp_path):
    whole = seen(DataLoader(Augmented(), 4), 4)
    draws = [draw for batch in whole for row in batch for draw in row[1:]]
    assert len(set(draws)) == 2 * 7 * 3
    assert seen(DataLoader(Augmented(), 4, num_workers=1), 3, tmp_path) == whole[:3]
    assert seen(DataLoader(Augmented(), 4, num_workers=2), 4, tmp_path) == whole[3:]


class Curriculum(data.Dataset):
    opened = False

    def set_epoch(self, epoch):
        self.level = epoch + random.random()

    def __len__(self):
        return 2

    def __getitem__(self, index):
        return self.level, self.opened


def open_dataset(number):
    data.get_worker_info().dataset.opened = True


def test_persistent_workers_are_initialised_and_told_each_epoch():
    loader = DataLoader(Curriculum(), 2, num_workers=1, persistent_workers=True, worker_init_fn=open_dataset)
    levels = [levels for levels, _ in seen(DataLoader(Curriculum(), 2), 3)]
    assert [int(level) for level, _ in levels] == [0, 1, 2]
    assert seen(loader, 3) == [[level, [True, True]] for level in levels]


class Counting(data.Dataset):
    def __init__(self, size, changed=None):
        self.size, self.changed, self.loaded = size, changed, 0

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        self.loaded += 1
        return -1 if index == self.changed else index


@pytest.mark.parametrize(("batch_size", "batch", "loaded"), [(2, [2, 3], 2), (None, 1, 1)])
def test_batch_one_million_is_reached_by_seeking(batch_size, batch, loaded):
    dataset = Counting(1000)
    assert seen(DataLoader(dataset, batch_size), 1_000_002, start=1_000_001) == [batch]
    assert dataset.loaded == loaded


def test_describing_a_huge_data_set_neither_plans_nor_reads_it_all():
    dataset = Counting(10**7)
    sampler = Counting(10**7)  # iterating it counts what is planned
    assert (
        kinds.source(DataLoader(dataset, 4, sampler=sampler), training=True).describe()["examples"] == 10**7
    )
    assert dataset.loaded < 100 and sampler.loaded < 1000


@pytest.mark.parametrize(
    "other",
    [
        DataLoader(Counting(1000, changed=999), 3),
        DataLoader(Counting(1001), 3),
        DataLoader(Counting(1000), 4),
        DataLoader(Counting(1000), 3, shuffle=True),
    ],
)
def test_a_run_refuses_a_changed_loader(other, tmp_path):
    seen(DataLoader(Counting(1000), 3), 1, tmp_path)
    with pytest.raises(RunFolderError, match="data"):
        seen(other, 2, tmp_path)


class OwnRandomness:
    def __init__(self):
        self.rng = np.random.default_rng(0)

    def __len__(self):
        return 7

    def __getitem__(self, index):
        return self.rng.random()

    def __iter__(self):
        return iter(self.rng.permutation(7))


@pytest.mark.parametrize(
    ("loader", "message"),
    [
        (DataLoader(NUMBERS, 2, sampler=data.DistributedSampler(NUMBERS, 2, 0)), "DistributedSampler"),
        (DataLoader(NUMBERS, 2, sampler=OwnRandomness()), "sampler gives other batches"),
        (DataLoader(OwnRandomness(), 2), "data set gives other examples"),
        (DataLoader(NUMBERS, 8, drop_last=True), "drop_last leaves nothing"),
    ],
)
def test_what_cannot_work_is_refused_with_the_reason(loader, message, tmp_path):
    with pytest.raises(DataError, match=message):
        seen(loader, 2, tmp_path)


@pytest.mark.parametrize(
    "loader",
    [
        DataLoader(NUMBERS, 3, shuffle=True, drop_last=True),
        DataLoader(NUMBERS, 3, sampler=data.SubsetRandomSampler(NUMBERS)),
        DataLoader(NUMBERS, batch_sampler=BatchSampler(RandomSampler(NUMBERS), 3, True)),
    ],
)
def test_evaluation_drops_no_batch_and_keeps_the_order(loader):
    found = shares(loader, training=False)
    assert [share.batch.tolist() for share in found] == [[0, 1, 2], [3, 4, 5], [6]]
    assert all(share.indices.equal(share.batch) for share in found)


class OwnBatchSampler(BatchSampler):
    pass


class OwnIteration(DataLoader):
    def __iter__(self):
        return super().__iter__()


@pytest.mark.parametrize(
    "loader",
    [
        DataLoader(NUMBERS, batch_sampler=OwnBatchSampler(NUMBERS, 3, True)),
        DataLoader(torch.arange(7), None, sampler=BatchSampler(NUMBERS, 3, True)),
        OwnIteration(NUMBERS, 3, drop_last=True),
    ],
)
def test_evaluation_refuses_dropping_that_it_cannot_undo(loader):
    with pytest.raises(DataError, match="drop_last=False"):
        shares(loader, training=False)


def test_a_data_set_that_collates_by_itself_gives_what_torch_gives():
    class Columns(Counting):
        def __getitems__(self, keys):
            return {"x": torch.tensor(keys)}

    loader = DataLoader(Columns(5), 2, collate_fn=lambda batch: batch)
    assert seen(loader) == plain(list(loader))


def test_shuffles():
    answers = {name: pf.data.shuffles(make()) for name, make in FORMS.items()}
    unknown = {"sampler", "batch sampler", "unsized batch sampler"}
    assert answers == {name: None if name in unknown else True for name in FORMS}
    assert pf.data.shuffles(DataLoader(NUMBERS)) is False and pf.data.shuffles(NUMBERS) is False
    assert pf.data.shuffles(pf.data.batches(torch.arange(3), 2)) is True
    assert pf.data.shuffles(iter(NUMBERS)) is None
