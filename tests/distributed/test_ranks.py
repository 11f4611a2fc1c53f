"""Two real ranks under torchrun. One launch runs many scenarios, since starting it takes seconds."""

import itertools
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import purefit as pf
from purefit.distributed.world import _attempt
from tests.distributed import scenarios
from tests.distributed.launch import torchrun
from tests.helpers import assert_close, assert_identical


def launch(job, folder, *options, gpus=False):
    torchrun(*options, "-m", "tests.distributed.scenarios", job, folder, gpus=gpus)
    return [torch.load(folder / f"{job}-{rank}.pt", weights_only=False) for rank in range(2)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    for language, words in (("en", "big red dog runs"), ("de", "groß rot Hund läuft")):
        lines = [" ".join(line) for size in (1, 2, 3) for line in itertools.permutations(words.split(), size)]
        (folder / f"train.{language}").write_text("\n".join(lines) + "\n", encoding="utf-8")
    return folder


@pytest.fixture(scope="module")
def ranks(folder):
    scenarios.resumable(folder / "from-one", 4)
    return launch("everything", folder)


@pytest.fixture(scope="module")
def restarted(folder):
    return launch("interrupted", folder, "--max-restarts=2")


def history(run_dir):
    return [{name: x for name, x in row.items() if name != "time"} for row in pf.read_history(run_dir)]


@pytest.mark.parametrize("name", scenarios.LIKE_ONE_PROCESS)
def test_two_ranks_equal_one_process(ranks, name):
    assert_close(ranks[0][name], scenarios.LIKE_ONE_PROCESS[name](), 1e-9)
    assert_identical(ranks[1][name], ranks[0][name])


@pytest.mark.parametrize("name", scenarios.COMPILED)
def test_two_compiled_ranks_equal_one_eager_process(ranks, name):
    assert_close(ranks[0][f"jit {name}"], scenarios.COMPILED[name][1](), 1e-9)
    assert_identical(ranks[1][f"jit {name}"], ranks[0][f"jit {name}"])


def test_predictions_come_in_input_order_with_their_indices(ranks):
    expected = scenarios.network()(scenarios.labelled(9)[0]).detach().numpy()
    found = ranks[1]["predict"]
    assert_close([found["arrays"], found["stream"], found["sampled"]], [expected] * 3)
    assert [indices.tolist() for *_, indices in found["batches"]] == [[8, 2, 5], [0], [7, 1, 3, 6, 4]]


def test_each_rank_computes_only_its_share(ranks):
    assert [rank["shares"] for rank in ranks] == [[3, 2] * 3, [2, 1] * 3]


def test_gradients_go_once_an_update_in_few_buckets_and_frozen_weights_stay_home(ranks):
    parameters, sizes, small_sizes, _ = ranks[0]["traffic"]
    assert sizes == [parameters + 2]  # with the loss and its weight
    assert len(small_sizes) == 4 and sum(small_sizes[:3]) == parameters and small_sizes[3] == 2


def test_a_log_keeps_no_bucket_alive(ranks):
    assert ranks[0]["traffic"][-1] == 8


def test_each_rank_and_micro_batch_has_its_own_mask(ranks):
    assert len({tuple(mask) for rank in ranks for mask in rank["masks"]}) == 8


def test_ranks_with_other_first_weights_end_equal_and_frozen_weights_stay(ranks):
    assert_identical(ranks[1]["unseeded"], ranks[0]["unseeded"])
    buffers, first = ranks[1]["unseeded"][1], scenarios.network(seed=0)[0]
    assert_identical([buffers["0.weight"], buffers["0.bias"]], [first.weight, first.bias])
    assert buffers["1.num_batches_tracked"] == 4 and buffers["1.running_mean"].all()


def test_one_rank_can_stop_all_and_evaluation_takes_the_first_ranks_weights(ranks):
    assert ranks[0]["lone_rank"] == ranks[1]["lone_rank"] == (1, pytest.approx(scenarios.lone_rank()[1]))


def test_a_running_mean_is_that_of_the_whole_batch(ranks):
    assert_close(ranks[1]["running_mean"], scenarios.running_mean())


def test_lengths_are_agreed(ranks):
    assert [rank["lengths"] for rank in ranks] == [[3, None, 2]] * 2


def test_one_rank_writes_and_prints_and_the_others_resume_without_its_disk(ranks, folder):
    assert "val_loss" in ranks[0]["output"][0] and ranks[1]["output"][0] == ""
    assert [row["epoch"] for row in history(folder / "own-0")] == [1, 2]
    assert not (folder / "own-1").exists()
    assert_identical(ranks[1]["output"][1], ranks[0]["output"][1])


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("no all_reduce", "PurefitError: .* Wrap the gradient function in pf.all_reduce"),
        ("other data", "DataError: .*different data. Give each the whole"),
        ("other streams", "DataError: .*Give each the whole"),
        ("other seeds", "DataError: .*with one seed"),
        ("other models", r"PurefitError: w is .*\[2\].* on rank 0, but .*\[3\].* on rank 1"),
        ("sampler", "DataError: remove the DistributedSampler"),
        ("file for a folder", "RunFolderError: cannot use .*train.en as a run folder"),
        ("lost history", ".*history.jsonl"),
        ("unpicklable", ".*Unpicklable: trouble in paradise"),
    ],
)
def test_every_rank_gets_the_error(ranks, name, message):
    for rank in ranks:
        assert re.match(message, rank["refusals"][name])


def test_a_run_goes_on_with_another_number_of_ranks(ranks, folder, tmp_path):
    expected = scenarios.resumable(tmp_path, 9)[1]
    with pytest.warns(UserWarning, match="ranks was 2 and is now 1"):
        from_two = scenarios.resumable(folder / "from-two", 9)
    assert_close([from_two, ranks[1]["from one rank"]], [(5, expected)] * 2, 1e-9)
    assert_close([history(folder / "from-one"), history(folder / "from-two")], [history(tmp_path)] * 2, 1e-9)


def test_restarts_end_on_the_bits_of_the_uninterrupted_run(ranks, restarted, folder):
    assert_identical(restarted, [ranks[0]["uninterrupted"]] * 2)
    assert history(folder / "interrupted") == history(folder / "uninterrupted")


def test_a_dead_rank_fails_the_other_and_sigterm_to_one_saves_and_ends_both(restarted, folder):
    notes = [(folder / f"notes-{rank}").read_text().splitlines() for rank in range(2)]
    later = ["starts at 5", "exits with 143", "starts at 7"]  # rank 0 saved its last step as it failed
    assert notes == [["starts at 0", "fails", *later], ["starts at 0", *later]]


def test_a_start_is_not_misled_by_what_ranks_that_died_while_joining_have_left():
    store = torch.distributed.HashStore()
    for attempt in (1, 2):
        store.add("purefit/tickets", 1)
        with ThreadPoolExecutor(3) as pool:
            assert list(pool.map(lambda rank: _attempt(store, rank, 3), (2, 1, 0))) == [attempt] * 3


def test_the_train_command_resumes_under_torchrun(ranks, folder):
    assert [rank["commands"] for rank in ranks] == [[0, 0]] * 2
    assert pf.checkpoint.steps(folder / "halves") == [3]
    shown = torchrun("-m", "purefit", *scenarios.command(folder, "halves", 6))
    assert shown.count("40 pairs") == 1 and shown.count("step 4/6") == 1 and "step 1/6" not in shown
    assert_identical(*(pf.checkpoint.read(folder / name, 6).leaves for name in ("halves", "whole")))
    assert history(folder / "halves") == history(folder / "whole")


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_two_nccl_ranks_equal_one_process(tmp_path):
    first, second = launch("on_gpus", tmp_path, gpus=True)
    assert_close(first, {name: scenario("cpu") for name, scenario in scenarios.ON_GPUS.items()}, 1e-6)
    assert_identical(second, first)
