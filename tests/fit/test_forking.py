import json
import shutil

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import purefit as pf
from tests.fit.classifier import fit, network, points, timeless
from tests.fit.test_loading import FIXTURES, contents
from tests.helpers import assert_close, assert_identical
from tests.loop.test_resume import Killed, assert_same_run, kill_before

X, Y = points(9, 1)
WRONG = X, (Y + 1) % 3
ADAM = pf.optim.adam(0.125)


def run(folder, optimizer=ADAM, model=None, **options):
    """Epochs of five steps. The validation labels are wrong, so the first epoch stays the best."""
    options = {"epochs": 4, "batch_size": 4, "valid": WRONG, "metrics": ["accuracy"], **options}
    return fit(model or network(noisy=True), optimizer, run_dir=folder, **options)


@pytest.fixture
def parent(tmp_path):
    run(tmp_path / "parent", epochs=2)
    return tmp_path / "parent"


@pytest.mark.parametrize("killed_at", [4, 6, 8])
def test_a_fork_with_no_change_is_the_uninterrupted_run(tmp_path, killed_at):
    plateau = pf.hooks.reduce_on_plateau(patience=0, factor=0.5)
    with pytest.raises(Killed):
        run(parent := tmp_path / "parent", hooks=[plateau, kill_before(killed_at)])
    before, whole = contents(parent), run(None, hooks=[plateau])
    assert_same_run(run(tmp_path / "fork", hooks=[plateau], resume=parent), whole, tmp_path / "fork")
    assert_identical(run(None, hooks=[plateau], resume=str(parent)).state, whole.state)
    assert_identical(pf.load_run(tmp_path / "fork", network(noisy=True)).state, whole.best_state)
    assert contents(parent) == before
    recorded = json.loads((tmp_path / "fork" / "run.json").read_text())["train"]["parent"]
    assert (recorded["folder"], recorded["step"]) == (str(parent), killed_at - 1)


RATES = {
    "a number": lambda: 0.125,
    "another number": lambda: 0.01,
    "a schedule": lambda: pf.optim.cosine(0.125, 3),
    "a longer schedule": lambda: pf.optim.cosine(0.125, 8),
}


@pytest.mark.parametrize("first", ["a number", "a schedule"])
@pytest.mark.parametrize("second", ["another number", "a longer schedule"])
def test_it_keeps_the_moments_and_takes_the_new_rate_as_an_ordinary_loop_does(tmp_path, first, second):
    net, (x, y), rates = network(), points(20), [RATES[first](), RATES[second]()]
    fit(net, pf.optim.adam(rates[0]), epochs=3, run_dir=tmp_path / "parent")
    fork = fit(net, pf.optim.adam(rates[1]), epochs=6, resume=tmp_path / "parent", run_dir=tmp_path / "fork")
    optimizer = torch.optim.Adam(net.parameters())
    for step in range(6):
        rate = rates[step >= 3]
        optimizer.param_groups[0]["lr"] = float(rate(torch.tensor(step))) if callable(rate) else rate
        optimizer.zero_grad()
        nn.functional.cross_entropy(net(x), y).backward()
        optimizer.step()
    assert_close(fork.model.params, dict(net.state_dict()), 1e-9)


def test_it_gains_and_loses_links_as_an_ordinary_loop_does(tmp_path):
    net, (x, y), clip = network(), points(20), pf.optim.clip_by_global_norm(0.05)
    longer = pf.optim.chain(clip, pf.optim.adam(0.125, weight_decay=0.5), pf.optim.moving_average(0.5))
    fit(net, pf.optim.chain(pf.optim.clip_by_value(0.01), ADAM), epochs=2, run_dir=tmp_path)
    fork = fit(net, longer, epochs=4, resume=tmp_path)
    optimizer, weights = torch.optim.Adam(net.parameters(), 0.125), []
    for step in range(4):
        optimizer.zero_grad()
        nn.functional.cross_entropy(net(x), y).backward()
        if step < 2:
            nn.utils.clip_grad_value_(net.parameters(), 0.01)
        else:
            nn.utils.clip_grad_norm_(net.parameters(), 0.05)
            optimizer.param_groups[0]["weight_decay"] = 0.5
        optimizer.step()
        weights.append(pf.tree.map(torch.clone, dict(net.state_dict())))
    assert_close(fork.model.params, weights[-1], 1e-5)
    assert_close(pf.optim.averaged_params(fork.state.opt_state), pf.tree.average(weights[2:]), 1e-5)


CHANGES = {
    "schedule": {"optimizer": pf.optim.adam(pf.optim.cosine(0.1, 20))},
    "clipping": {"optimizer": pf.optim.chain(pf.optim.clip_by_global_norm(0.1), ADAM)},
    "batch size": {"batch_size": 3},
    "data": {"data": TensorDataset(*points(14, 3)), "valid": (X, Y)},
    "seed": {"seed": 1},
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_fork_resumes_to_the_bit_though_its_parent_has_gone_on(parent, tmp_path, change):
    options = {"resume": parent, "restore_best": True, **CHANGES[change]}
    whole = run(None, **options)
    assert whole.history[:2] == pf.read_history(parent) and whole.history[-1]["epoch"] == 4
    with pytest.raises(Killed):
        run(tmp_path / "fork", hooks=[kill_before(13)], **options)
    run(parent, epochs=3)
    for _ in range(2):
        assert_same_run(run(tmp_path / "fork", **options), whole, tmp_path / "fork")


def test_a_fork_needs_neither_its_parent_nor_the_same_first_weights_to_go_on(parent, tmp_path, capsys):
    options = {"resume": parent, "valid": (X, Y)}
    whole, other = run(None, **options), network(noisy=True)
    assert f"forking {parent} at step 10" in capsys.readouterr().err
    nn.init.ones_(other[0].weight)
    run(tmp_path / "fork", epochs=3, **options)
    shutil.rmtree(parent)
    for _ in range(2):
        assert_same_run(run(tmp_path / "fork", model=other, **options), whole, tmp_path / "fork")


def test_scores_on_other_data_do_not_compete(tmp_path):
    (x, y), options = points(20), {"model": network(), "hooks": [pf.hooks.early_stopping(patience=2)]}
    parent = run(tmp_path, valid=(x, y), epochs=2, **options)
    fork = run(None, resume=tmp_path, valid=(x, (y + 1) % 3), epochs=9, **options)
    assert fork.history[2]["val_loss"] > parent.history[-1]["val_loss"]
    assert (fork.best_state.step, fork.history[-1]["epoch"]) == (15, 5)


@pytest.mark.parametrize(("size", "expected"), [(2, range(8, 20)), (8, range(8, 20)), (3, range(20))])
def test_another_batch_size_goes_on_in_the_data_if_a_batch_begins_there(tmp_path, size, expected):
    def note(event):
        if isinstance(event, pf.hooks.BatchStart) and event.phase == "train":
            seen.append(event.batch[0])

    seen, options = [], {"epochs": 1, "shuffle": False, "data": TensorDataset(*points(20))}
    with pytest.raises(Killed):
        run(tmp_path, hooks=[kill_before(3)], **options)
    run(None, resume=tmp_path, batch_size=size, hooks=[note], **options)
    assert torch.cat(seen).equal(points(20)[0][list(expected)])


def test_a_new_seed_draws_new_masks(parent):
    options = {"resume": parent, "data": [points(20)], "batch_size": None}
    assert run(None, **options).history[2]["loss"] != run(None, **options, seed=1).history[2]["loss"]


def test_a_loaded_checkpoint_is_forked_and_a_fork_again(parent, tmp_path):
    net, slow = network(noisy=True), pf.optim.adam(0.01)
    run(tmp_path / "a", slow, resume=pf.load_run(parent, net, "best"), epochs=2)
    second = run(tmp_path / "b", slow, resume=tmp_path / "a")
    expected = run(None, slow, resume=run(None, epochs=1))
    assert_same_run(second, expected, tmp_path / "b")
    assert pf.load_run(tmp_path / "b", net).state.step == 5
    shutil.rmtree(parent)
    assert pf.load_run(tmp_path / "b", net).state.step == 5
    with pytest.raises(pf.CheckpointError, match=r"no longer in .*parent"):
        pf.load_run(tmp_path / "b", net, 3)


def test_overwriting_a_fork_leaves_no_old_row(parent, tmp_path):
    run(tmp_path / "fork", valid=None)
    fork = run(tmp_path / "fork", resume=parent, overwrite=True)
    assert timeless(pf.read_history(tmp_path / "fork")) == timeless(fork.history)


def test_a_format_1_folder_is_forked(tmp_path):
    fork = run(tmp_path, pf.optim.adamw(0.01), resume=FIXTURES / "run-v1", epochs=2)
    assert [row["step"] for row in fork.history] == [3, 9] and fork.history[-1]["learning_rate"] == 0.01


def test_mistakes_are_refused_and_change_nothing(parent, tmp_path):
    run(other := tmp_path / "other", epochs=2, seed=1)
    run(fork := tmp_path / "fork", resume=parent, epochs=3)
    (tmp_path / "link").symlink_to(parent)
    before = [contents(folder) for folder in (parent, other, fork)]
    for folder, options, message in [
        (tmp_path / "link", {"resume": parent, "overwrite": True}, "run_dir of its own"),
        (parent, {"resume": pf.load_run(parent, network(noisy=True))}, "run_dir of its own"),
        (None, {"resume": parent, "epochs": 2}, "are totals"),
        (None, {"resume": parent, "optimizer": "sgd"}, "kind of optimizer"),
        (fork, {"resume": other}, r"parent\.folder was"),
        (fork, {"resume": pf.load_run(parent, network(noisy=True))}, r"parent\.step was 10 and is now 5"),
        (fork, {}, r"parent\.folder was"),
        (parent, {"resume": other}, r"parent\.folder was None"),
        (fork, {"resume": parent, "optimizer": pf.optim.adam(0.5)}, "learning_rate was"),
    ]:
        with pytest.raises(pf.PurefitError, match=message):
            run(folder, **options)
    for folder, files in zip((parent, other, fork), before, strict=True):
        assert {x: y for x, y in contents(folder).items() if x.name != ".lock"}.items() <= files.items()


@pytest.mark.parametrize("edit", [('"step"', '"stop"'), ('"micro_batches": null', '"micro_batches": "2"')])
def test_a_damaged_record_is_named(parent, tmp_path, edit):
    run(fork := tmp_path / "fork", resume=parent, epochs=3)
    (fork / "run.json").write_text((fork / "run.json").read_text().replace(*edit))
    for read in (lambda: run(fork, resume=parent), lambda: pf.load_run(fork, network(noisy=True))):
        with pytest.raises(pf.RunFolderError, match=r"run\.json is damaged"):
            read()


def test_a_fork_keeps_the_best_checkpoint_that_its_parent_loses(parent, tmp_path):
    best = pf.load_run(parent, network(noisy=True))
    options = {"optimizer": pf.optim.adam(30.0), "resume": parent, "restore_best": True}  # it only gets worse
    with pytest.raises(Killed):
        run(tmp_path / "fork", hooks=[kill_before(18)], **options)
    shutil.rmtree(parent)
    for found in (run(tmp_path / "fork", **options), pf.load_run(tmp_path / "fork", network(noisy=True))):
        assert_identical(found.model.params, best.model.params)


def scheduled(folder, kind, interval, **options):
    net = network()
    scheduler = kind(torch.optim.SGD(net.parameters(), 0.1))
    return run(folder, {"scheduler": scheduler, "interval": interval}, net, **options)


def halving(optimizer):
    return torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)


def test_an_epoch_that_the_runs_end_cuts_short_steps_no_scheduler(tmp_path):
    scheduled(tmp_path, halving, "epoch", steps=7, epochs=None)
    assert_identical(*(scheduled(x, halving, "epoch", steps=15, epochs=None).state for x in (tmp_path, None)))


def test_a_scheduler_of_another_interval_catches_up_or_is_refused(tmp_path):
    def cosine(optimizer):
        return torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 20)

    scheduled(tmp_path / "a", halving, "epoch", epochs=2)
    fork, fresh = (
        scheduled(tmp_path / "b", cosine, "step", resume=tmp_path / "a"),
        scheduled(None, cosine, "step"),
    )
    assert fork.history[-1]["learning_rate"] == fresh.history[-1]["learning_rate"]
    with pytest.raises(pf.ConfigError, match="how many epochs"):
        scheduled(None, halving, "epoch", resume=tmp_path / "b", epochs=6)


def test_a_run_that_ended_inside_an_epoch_finishes_it(tmp_path):
    for resume in (None, run(tmp_path, steps=3, epochs=None)):
        longer = run(None if resume else tmp_path, epochs=2, resume=resume)
        assert [(row["epoch"], row["step"]) for row in longer.history] == [(1, 3), (1, 5), (2, 10)]
        assert_identical(longer.state, run(None, epochs=2).state)
