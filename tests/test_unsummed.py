"""Values that are not sums arrive as the loss returned them."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import purefit as pf
from purefit.metrics import Last, Max, Min
from tests.fit.classifier import timeless
from tests.helpers import assert_identical

MODEL = pf.Model({"w": torch.ones(())}, {}, lambda params, buffers, key, x, train: (params["w"] * x, buffers))
OPTIMIZER = pf.optim.sgd(1e-3)


def picture(x):
    return (x[-1].abs() * torch.arange(6).view(2, 3)).byte()


def numbers_loss(params, buffers, batch, key, train=True):
    x, counts = batch
    metrics = {"top": Max(x), "bottom": Min(x.long() * 2**55 + 1), "mean": (x * counts).sum()}
    return pf.Loss(((params["w"] - x).square() * counts).sum(), counts.sum(), metrics=metrics)


def loss_fn(params, buffers, batch, key, train=True):
    loss, x = numbers_loss(params, buffers, batch, key), batch[0]
    samples = {
        "picture": Last(picture(x)),
        "note": "<b>as it is</b>",
        "w": Last(params["w"]),
        "end": Last(x[-1]),
    }
    return loss._replace(metrics=loss.metrics | samples)


def stepper(grad_fn):
    return pf.make_train_step(grad_fn, OPTIMIZER), pf.init_state(MODEL.params, OPTIMIZER)


def assert_are_of(x, logs):
    expected = {"top": x.max(), "bottom": x.min().long() * 2**55 + 1, "picture": picture(x), "end": x[-1]}
    assert_identical({name: logs[name] for name in expected}, expected)
    assert logs["note"] == "<b>as it is</b>" and not logs["w"].requires_grad


X = torch.tensor([-3.0, -9, -1, -20, -4, -7])
PARTS = st.lists(
    st.tuples(st.lists(st.integers(-40, 40), min_size=1, max_size=3), st.booleans()), min_size=1, max_size=4
)


@given(PARTS.filter(lambda parts: any(counts for _, counts in parts)))
def test_micro_batches_and_batches_of_any_sizes_give_those_of_the_ones_that_count(parts):
    def with_rows(params, buffers, batch, key, train=True):
        loss, x = loss_fn(params, buffers, batch, key), batch[0]
        return loss._replace(metrics=loss.metrics | {"rows": Last({"x": x, "text": str(x.tolist())})})

    batches = [(torch.tensor(x).float(), torch.full((len(x),), counts)) for x, counts in parts]
    counted = [x for x, counts in batches if counts.any()]
    step, state = stepper(pf.accumulate(pf.gradient(with_rows)))
    logs, values = step(state, batches)[1], pf.evaluate(MODEL, with_rows, batches)
    assert_are_of(whole := torch.cat(counted), logs)
    assert (values["top"], values["end"]) == (whole.max(), whole[-1]) and values["picture"].equal(
        picture(whole)
    )
    for rows in (logs["rows"], values["rows"]):
        assert rows["x"].equal(counted[-1]) and rows["text"] == str(counted[-1].tolist())


@pytest.mark.parametrize("way", ["jit", "donate", "jit accumulate", "torch.compile", "clipped", "mean"])
def test_under_transforms(way):
    batch = X, torch.ones(6)
    grad_fn = {
        "jit accumulate": pf.accumulate(pf.gradient(loss_fn)),
        "clipped": pf.per_example.clipped(loss_fn, 1.0, chunk_size=4),
        "mean": pf.mean_gradient(loss_fn),
    }.get(way, pf.gradient(loss_fn))
    step, state = stepper(grad_fn)
    if way == "torch.compile":
        step = torch.compile(step, fullgraph=True, backend="aot_eager")
    elif way not in ("clipped", "mean"):
        step = pf.jit(step, donate=way == "donate", backend="aot_eager")
    batch = [(x, torch.ones(2)) for x in X.split(2)] if way == "jit accumulate" else batch
    state, logs = step(state, batch)
    step(state, batch)
    assert_are_of(X, logs)
    assert logs["w"] == 1  # the weight as the loss saw it


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.inductor)])
def test_a_scan_stacks_them(backend):
    step, state = stepper(pf.gradient(loss_fn))
    _, logs = pf.scan(pf.jit(step, backend=backend), state, (X.view(3, 2), torch.ones(3, 2)))
    for index, x in enumerate(X.view(3, 2)):
        assert_are_of(x, {name: column[index] for name, column in logs.items() if name != "sums"})


@pytest.mark.inductor
@pytest.mark.parametrize("loss", [numbers_loss, loss_fn])
def test_a_compiled_evaluation(loss):
    x = pf.random.normal(pf.random.key(0), 80) * 9
    values = pf.evaluate(MODEL, loss, (x, torch.ones(80)), batch_size=2, compile=True)
    assert values["top"] == x.max()
    assert loss is numbers_loss or (
        values["picture"].equal(picture(x)) and values["note"] == "<b>as it is</b>"
    )


def test_each_member_of_a_sweep_has_its_own():
    step, state = stepper(pf.gradient(loss_fn))
    _, logs = pf.sweep.vmap(step, separate=True)(pf.tree.stack([state] * 2), (X.view(2, 3), torch.ones(2, 3)))
    assert logs["top"].tolist() == [-1, -4] and logs["picture"][1].equal(picture(X))
    assert logs["note"] == "<b>as it is</b>"


def test_hooks_and_rows_of_fit_across_a_resume(tmp_path):
    seen, data = [], (X, torch.ones(6))

    def fit(folder, stop_at=None):
        def hook(event):
            if isinstance(event, pf.hooks.BatchStart) and (event.phase, event.step) == ("train", stop_at):
                raise KeyboardInterrupt
            if isinstance(event, pf.hooks.BatchEnd):
                seen.append(event.logs)

        options = {"epochs": 2, "batch_size": 2, "shuffle": False, "hooks": [hook]}
        return pf.fit(MODEL, OPTIMIZER, loss_fn, data, data, run_dir=tmp_path / folder, **options)

    whole = fit("whole")
    for x, logs in zip(X.split(2) * 4, seen, strict=True):
        assert_are_of(x, logs)
    assert [whole.history[1][name] for name in ("top", "val_top", "end", "val_end")] == [-1, -1, -7, -7]
    assert not {"picture", "note", "val_picture"} & whole.history[1].keys()
    with pytest.raises(KeyboardInterrupt):
        fit("parts", stop_at=3)
    assert timeless(fit("parts").history) == timeless(whole.history)


def test_an_epochs_row_has_the_extreme_whether_steps_are_scanned_or_not(tmp_path):
    x = pf.random.normal(pf.random.key(0), 200) * 9
    data = x, x < 10  # the greatest values count for nothing
    scanned = pf.fit(MODEL, OPTIMIZER, numbers_loss, data, epochs=1, batch_size=1, progress=False).history
    hooks = [epochs := pf.hooks.Epochs(1)]
    list(
        pf.train(*stepper(pf.gradient(numbers_loss)), pf.data.batches(data, 1), run_dir=tmp_path, hooks=hooks)
    )
    assert scanned[0]["top"] == epochs.history[0]["top"] == x[x < 10].max()
    assert not [name for name in pf.read_history(tmp_path)[0] if name.startswith("sums")]


def test_what_is_neither_a_sum_nor_marked_is_refused():
    grad_fn = pf.gradient(lambda w, *_: pf.Loss(w, 1, metrics={"words": ["a", "b"]}))
    with pytest.raises(pf.WrongTypeError, match=r"'words' is a list.*pf.metrics.Last"):
        grad_fn(torch.ones(()), {}, None, pf.random.key(0))
