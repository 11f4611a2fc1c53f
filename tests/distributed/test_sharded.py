"""Sharded runs on two and three real ranks. One launch runs many scenarios, since it is slow to start."""

import itertools
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

import purefit as pf
from purefit import translation
from tests.distributed import forked, killing, sharded
from tests.helpers import assert_close, assert_identical


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sharded")
    for language, words in (("en", "big red dog"), ("de", "groß rot Hund")):
        lines = map(" ".join, itertools.permutations(words.split()))
        (folder / f"train.{language}").write_text("\n".join(lines), encoding="utf-8")
    forked.run_module("tests.distributed.sharded", folder)
    return folder


@pytest.fixture(scope="module")
def jobs(folder):
    """By the number of ranks, what each of them found."""
    return {
        n: [torch.load(folder / f"{n}-{rank}.pt", weights_only=False) for rank in range(n)] for n in (2, 3)
    }


@pytest.fixture(scope="module")
def uninterrupted(tmp_path_factory):
    return sharded.resumable(tmp_path_factory.mktemp("one"), 4)


@pytest.mark.parametrize("name", sharded.LIKE_ONE_PROCESS)
def test_ranks_equal_one_process(jobs, name):
    expected = sharded.LIKE_ONE_PROCESS[name]()
    for first, *others in ([rank[name] for rank in ranks] for ranks in jobs.values() if name in ranks[0]):
        assert_close(first, expected, 1e-9)
        assert_identical(others, [first] * len(others))
    assert name in jobs[2][0] or name in jobs[3][0]


def test_ranks_equal_an_ordinary_loop(jobs):
    net = sharded.built()
    used = [x for name, x in net.named_parameters() if not name.startswith("unused")]
    optimizer, batches = torch.optim.AdamW(used, 0.01), pf.data.batches(sharded.examples(), 6, seed=0)
    for tokens, labels in (batches[step] for step in range(3)):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(net(tokens), labels).backward()
        torch.nn.utils.clip_grad_norm_(used, 0.3)
        optimizer.step()
    expected = {name: x.detach() for name, x in net.named_parameters() if not name.startswith("unused")}
    for ranks in jobs.values():
        assert_close(pf.tree.select(ranks[0]["plain"][0].params, list(expected)), expected, 1e-9)


def test_bf16_rounds_as_on_unsharded_ranks(jobs):
    for ours, unsharded in jobs[2][0]["bf16"]:
        assert_close(ours[0].params, unsharded[0].params, 1e-6)
    assert_identical(jobs[2][1]["bf16"], jobs[2][0]["bf16"])


def test_each_rank_holds_its_share_of_weights_gradients_and_slots(jobs):
    sizes = [rank["sizes"] for rank in jobs[3]]
    for path, (count, _) in sizes[0].items():
        assert sum(one[path][1] for one in sizes) == count
    ends = (
        "buffers.embedding.weight",
        "mean.blocks.1.up.weight",
        "grads.blocks.1.up.weight",
        "params.gate.weight",
    )
    found = [[one[next(path for path in one if path.endswith(end))][1] for one in sizes] for end in ends]
    assert found == [[20, 20, 15], [15, 15, 5], [15, 15, 5], [5, 0, 0]]


@pytest.mark.parametrize("jit", [0, 1])
def test_weights_are_gathered_where_they_are_used_and_freed_after(jobs, jit):
    alive = jobs[2][0]["passes"]["shard", jit][1]
    assert len(alive) == 12 + 23 and 1 <= max(alive) <= 3


@pytest.mark.parametrize("jit", [0, 1])
@pytest.mark.parametrize("place", ["shard", "from_module"])
def test_each_gradient_leaves_before_the_next_layers_is_computed(jobs, place, jit):
    backward = jobs[2][0]["passes"][place, jit][0][12:]
    assert backward == ["product", "product", "sum"] * 11 + ["product", "sum"]


def test_three_ranks_that_overlap_their_all_reduce_resume_to_the_bit(jobs):
    assert_identical(*jobs[3][2]["overlapped"])


def test_gradients_that_are_kept_stay_and_others_are_freed(jobs):
    first, copies, later = jobs[2][0]["kept"]
    assert_identical(first, copies)
    assert later == [None, None]


def test_remat_gathers_no_weight_a_third_time(jobs):
    assert jobs[2][0]["remat gathers"] == 2 * 12 + 1


def test_all_ranks_get_the_first_ranks_weights(jobs):
    assert_identical([rank["unseeded"] for rank in jobs[2]], [pf.from_module(sharded.built()).params] * 2)


def test_a_donated_state_is_written_over(jobs):
    addresses, use = jobs[2][0]["donation"]
    assert addresses == 1 and use.startswith("DonatedError")


def test_weights_come_from_safetensors_and_go_back(jobs):
    stored, loaded, again, is_sharded = jobs[2][1]["files"]
    assert_identical([loaded, again], [pf.tree.cast(stored, torch.float64)] * 2)
    assert is_sharded


@pytest.mark.parametrize("name", ["three-to-two", "unsharded-first", "whole-run", "fork"])
def test_a_run_goes_on_with_other_ranks(jobs, uninterrupted, name):
    assert_close(jobs[2][1][name], uninterrupted, 1e-9)


def test_a_sharded_run_opens_and_goes_on_in_one_process(jobs, folder, uninterrupted, tmp_path):
    run_dir = shutil.copytree(folder / "three-to-one", tmp_path / "run")
    assert_identical(pf.load_run(run_dir, sharded.partly_frozen(), "last").model.params, jobs[2][0]["loaded"])
    assert_close(sharded.resumable(run_dir, 4), uninterrupted, 1e-9)


def test_each_rank_writes_its_own_files_and_frozen_ones_are_linked(jobs, folder):
    older, newer = sorted((folder / "frozen").glob("step-*"))
    parts = [f"{kind}-rank0000{rank}.safetensors" for kind in ("frozen", "tensors") for rank in range(3)]
    assert {path.name for path in newer.iterdir()} == {
        *parts,
        "tensors.safetensors",
        "manifest.json",
        "SHA256SUMS",
    }
    assert all((older / name).samefile(newer / name) for name in parts[:3])
    subprocess.run(["sha256sum", "--check", "--quiet", "SHA256SUMS"], cwd=newer, check=True)
    assert_identical(
        pf.checkpoint.read(folder / "frozen").leaves, pf.tree.flatten(jobs[3][0]["frozen files"][0][1])
    )


def test_the_train_command_shards_and_its_run_translates_in_one_process(jobs, folder):
    assert [rank["commands"] for rank in jobs[2]] == [[0, 0]] * 2
    assert (folder / "translation" / "step-00000002" / "tensors-rank00001.safetensors").exists()
    ours, unsharded = (translation.load(folder / name) for name in ("translation", "unsharded translation"))
    assert_close(ours.params, unsharded.params, 1e-4)
    assert ours.translate(["red dog"], beam=1) == unsharded.translate(["red dog"], beam=1)


def flip_a_byte(path):
    path.write_bytes((content := path.read_bytes())[:-1] + bytes([content[-1] ^ 1]))


def drop_with_its_checksum(path):
    path.unlink()
    lines = (sums := path.with_name("SHA256SUMS")).read_text().splitlines(keepends=True)
    sums.write_text("".join(line for line in lines if path.name not in line))


@pytest.mark.parametrize("damage", [flip_a_byte, Path.unlink, drop_with_its_checksum])
def test_a_checkpoint_with_a_damaged_shard_is_passed_over(folder, tmp_path, damage):
    run_dir = shutil.copytree(folder / "three-to-one", tmp_path / "run")
    damage(run_dir / "step-00000006" / "tensors-rank00002.safetensors")
    with pytest.warns(UserWarning, match="step-00000006.*passing over it"):
        assert pf.checkpoint.read(run_dir).step == 3


def test_a_loop_that_is_left_saves_its_last_step(jobs, folder):
    state, restored, is_sharded = jobs[2][1]["break"]
    assert pf.checkpoint.steps(folder / "break") == [2] and is_sharded
    assert_identical(restored, {"params": state.params})


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("scheduler", "ConfigError: torch's own optimizer code.*cannot be sharded"),
        ("write", "ConfigError: the model writes to gate.weight, which is sharded"),
        ("assignment", "ConfigError: the model writes to gate.weight, which is sharded"),
        ("on rank zero", "PurefitError: only some ranks have asked for the values"),
        ("nested", "ConfigError: .*Pass those to the outer one too"),
        ("no gathering", "ConfigError: .*wrap it in pf.distributed.gathering"),
        ("pickle", "ConfigError: a sharded tensor would be saved with this rank's rows alone"),
        ("one rank fails", "ValueError: .*rank one alone"),
        ("no all_reduce", r"ConfigError: the parameters are sharded, so pass pf.all_reduce\("),
        ("wrapper", "ConfigError: .*Put a wrapper of your own outside all_reduce"),
        ("unsupported rule", "ConfigError: the optimizer cannot run on sharded tensors: .*unique"),
        ("own folders", "RunFolderError: each rank saves its own shards"),
        ("other frozen weights", "RunFolderError: .*the values of buffers.blocks.0.* differ"),
        ("other code", "RunFolderError: .*computes something else"),
    ],
)
def test_every_rank_gets_the_refusal(jobs, name, message):
    for rank in jobs[2]:
        assert re.match(message, rank["refusals"][name])


def test_killing_random_ranks_changes_no_bit(tmp_path):
    forked.run_module("tests.distributed.killing", tmp_path)
    assert (tmp_path / "kills").read_text().count("in a save") == 10  # and as many at any time
    killed, undisturbed = (tmp_path / name for name in ("killed", "undisturbed"))
    assert_identical(*(pf.checkpoint.read(one, killing.STEPS).leaves for one in (killed, undisturbed)))
    rows = [[row | {"time": 0} for row in pf.read_history(one)] for one in (killed, undisturbed)]
    assert rows[0] == rows[1]
