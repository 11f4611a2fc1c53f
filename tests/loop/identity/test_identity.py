"""A run folder serves the run that computes the same, and no other."""

import functools
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, Dataset, IterableDataset, WeightedRandomSampler

import purefit as pf
from tests.fit.classifier import points, timeless
from tests.helpers import assert_close, assert_identical, examples, problem

X, Y = points(40, dtype=torch.float32)


class Net(nn.Module):
    def __init__(self, code=lambda net, x: net.last(net.middle(net.first(x))), middle=None, seed=0):
        super().__init__()
        with torch.random.fork_rng():
            torch.seed() if seed is None else torch.manual_seed(seed)
            self.first, self.last = nn.Linear(4, 32), nn.Linear(32, 3)
        self.middle, self.code = middle or nn.ReLU(), code
        self.register_buffer("scale", torch.tensor(2.0))

    def forward(self, x):
        return self.code(self, x) * self.scale


def between(activation):
    return Net(lambda net, x: net.last(activation(net.first(x))))


def with_scale(value):
    (net := Net()).scale.fill_(value)
    return net


def with_backbone(seed):
    net = Net()
    net.first = Net(seed=seed).first.requires_grad_(False)
    return net


def convolving(padding_mode):
    torch.manual_seed(0)
    layer = nn.Conv1d(1, 2, 3, padding=1, padding_mode=padding_mode)
    return nn.Sequential(nn.Unflatten(1, (1, 4)), layer, nn.Flatten(), nn.Linear(8, 3))


def grouped(fast):
    return pf.optim.by_path({fast: pf.optim.sgd(0.1)}, default=pf.optim.sgd(0.01))


def penalised(weight):
    return lambda scores, y: functional.cross_entropy(scores, y) + weight * scores.square().mean()


def mapped(fn):
    return pf.data.batches((X, Y), 8).map(lambda batch: (fn(batch[0]), batch[1]))


def fit(folder, model=None, optimizer="adam", loss="cross_entropy", data=(X, Y), **options):
    options = {"epochs": 1, "progress": False, **options}
    return pf.fit(Net() if model is None else model, optimizer, loss, data, run_dir=folder, **options)


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


STEP = "model, the loss or the optimizer computes something else"
EDITS = {
    "forward": ("model", between, [torch.relu, lambda x: x.relu() + x], STEP),
    "activation": ("model", between, [torch.relu, torch.tanh], STEP),
    "a leak": ("model", between, [torch.relu, functional.leaky_relu], STEP),
    "a far limit": ("model", between, [torch.relu, functional.relu6], STEP),
    "gradient alone": ("model", between, [torch.relu, lambda x: (x + x.detach()).relu() / 2], STEP),
    "dropout": (
        "model",
        lambda p: Net(middle=nn.Dropout(p)),
        [0.1, 0.11],
        r"p was '0\.1' and is now '0\.11'",
    ),
    "a layer": ("model", lambda kind: Net(middle=kind()), [nn.GELU, nn.SiLU], "'GELU' and is now 'SiLU'"),
    "eps": ("model", lambda x: Net(middle=nn.LayerNorm(32, x)), [1e-12, 1e-11], "eps was"),
    "from_module": ("model", lambda kind: pf.from_module(Net(middle=kind())), [nn.ReLU, nn.Tanh], STEP),
    "freeze": (
        "model",
        lambda kind: pf.freeze(pf.from_module(Net(middle=kind())), "first"),
        [nn.ELU, nn.SELU],
        STEP,
    ),
    "normalize_input": ("model", lambda x: pf.normalize_input(pf.from_module(Net()), 0, x), [1, 1.01], STEP),
    "padding_mode": ("model", convolving, ["zeros", "reflect"], STEP),
    "a constant": ("model", with_scale, [2.0, 2.001], r"values of buffers\.scale differ"),
    "a constant that was zero": ("model", with_scale, [0.0, 0.5], r"values of buffers\.scale differ"),
    "a frozen backbone": ("model", with_backbone, [1, 2], r"values of buffers\.first\.bias"),
    "a width": ("model", lambda n: nn.Sequential(nn.Linear(4, n), nn.Linear(n, 3)), [5, 6], "was '5'"),
    "the loss's body": ("loss", penalised, [0, 1e-3], STEP),
    "a class that no batch has": (
        "loss",
        lambda n: nn.CrossEntropyLoss(ignore_index=n),
        [7, 8],
        "ignore_index",
    ),
    "a metric's body": ("metrics", lambda n: {"m": lambda scores, y: scores[:, n].mean()}, [0, 1], "logs.m"),
    "nesterov": ("optimizer", lambda on: pf.optim.sgd(0.1, 0.9, nesterov=on), [False, True], STEP),
    "nesterov in a warm-up": (
        "optimizer",
        lambda on: pf.optim.sgd(lambda step: step / 100, 0.9, nesterov=on),
        [False, True],
        STEP,
    ),
    "groups": ("optimizer", grouped, ["first", "last"], r"params\.first"),
    "map": ("data", mapped, [lambda x: x, lambda x: x * 2], "first batch differs"),
    "map of one value": (
        "data",
        mapped,
        [lambda x: x, lambda x: x.clamp(max=X.max() - 0.01)],
        "batch|contents",
    ),
}


@pytest.mark.parametrize("epochs", [1, 2], ids=["finished", "with steps to go"])
@pytest.mark.parametrize(("name", "make", "values", "message"), EDITS.values(), ids=EDITS)
def test_an_edit_is_refused_by_name_and_costs_nothing(tmp_path, name, make, values, message, epochs):
    fit(tmp_path, **{name: make(values[0])})
    before = files(tmp_path)
    with pytest.raises(pf.RunFolderError, match=f"({message}).*another folder.*overwrite=True"):
        fit(tmp_path, **{name: make(values[1])}, epochs=epochs)
    assert files(tmp_path) == before
    edited = {name: make(values[1]), "epochs": epochs}
    afresh = fit(tmp_path, **edited, overwrite=True)
    assert_identical(afresh.state, fit(None, **edited).state)
    assert timeless(pf.read_history(tmp_path)) == timeless(fit(tmp_path, **edited).history)


def test_an_edit_to_validation_alone_is_refused(tmp_path):
    def net(factor):
        return Net(lambda net, x: net.last(net.first(x)) * (1 if net.training else factor))

    fit(tmp_path, net(1), valid=(X, Y))
    with pytest.raises(pf.RunFolderError, match="val_loss"):
        fit(tmp_path, net(2), valid=(X, Y))


def spelled_out(scores, y):
    return (scores.logsumexp(1) - scores.gather(1, y[:, None])[:, 0]).mean()


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize(
    "edit",
    [
        {"model": Net(middle=nn.ReLU(inplace=True))},
        {"model": between(lambda x: (x + x.abs()) / 2)},
        {"model": Net(lambda net, x: net.last(net.middle(net.first(x.flip(0)).flip(0))))},
        {"model": pf.from_module(Net())},
        {"loss": nn.CrossEntropyLoss()},
        {"loss": spelled_out},
        {"loss": functools.partial(functional.cross_entropy, reduction="mean")},
        {"optimizer": pf.optim.adam()},
        {"data": mapped(lambda x: x * 3 / 3)},
    ],
)
def test_an_edit_that_computes_the_same_goes_on(tmp_path, edit, precision):
    same = {"data": mapped(lambda x: x), "precision": precision}
    first = fit(tmp_path, **same)
    assert fit(tmp_path, **{**same, **edit}, epochs=2).history[0] == first.history[0]


def test_sums_in_another_order_go_on(tmp_path):
    def by_columns(net, x):
        return net.last(sum(map(torch.outer, x.T, net.first.weight.T), net.first.bias).relu())

    fit(tmp_path)
    assert len(fit(tmp_path, Net(by_columns), epochs=2).history) == 2


def test_an_edit_as_small_as_the_rounding_of_bf16_is_refused(tmp_path):
    def smoothed(share):
        return lambda scores, y: functional.cross_entropy(scores, y, label_smoothing=share)

    fit(tmp_path, loss=smoothed(0.1), precision="bf16")
    with pytest.raises(pf.RunFolderError, match=STEP):
        fit(tmp_path, loss=smoothed(0.12), precision="bf16")


@pytest.mark.inductor
def test_a_step_in_bf16_goes_on_once_it_is_no_longer_compiled(tmp_path):
    model, optimizer = pf.from_module(Net(middle=nn.GELU())), pf.optim.adam()
    step = pf.make_train_step(pf.gradient(pf.supervised(model, "cross_entropy", precision="bf16")), optimizer)
    first = pf.init_state(model.params, optimizer, 0, model.buffers)
    for steps, fn in enumerate([pf.jit(step), step], 1):
        assert len(list(pf.train(fn, first, [(X, Y)], steps, tmp_path))) == 1


def test_a_hand_composed_step_is_known_by_what_it_computes(tmp_path):
    def descend(rate, precision="fp32"):
        loss = pf.with_precision(lambda w, x: (x @ w["a"] @ w["b"]).float().square().mean(), precision)

        def step(weights, x):
            grads, value = torch.func.grad_and_value(loss)(weights, x)
            return pf.tree.map(lambda w, g: w - rate * g, weights, grads), {"loss": value}

        return step

    def run(step, steps):
        unseeded = {"a": torch.randn(4, 8), "b": torch.randn(8, 2)}
        return list(pf.train(step, unseeded, pf.data.batches(X, 8), steps, tmp_path))

    run(descend(0.01), 2)
    assert len(run(descend(0.01), 3)) == len(run(pf.jit(descend(0.01), backend="aot_eager"), 4)) == 1
    for other in (descend(0.0101), descend(0.01, "bf16")):
        with pytest.raises(pf.RunFolderError, match=STEP):
            run(other, 5)


def test_the_trials_leave_no_trace_in_a_run(tmp_path):
    def in_place(state, batch):
        return state.add_(batch.mul_(2).sum() + torch.rand(())), {}

    ends = []
    for folder in (None, tmp_path):
        torch.manual_seed(0)
        ends.append(list(pf.train(in_place, torch.full((2,), 0.5), [X.clone()], 3, folder))[-1][0])
    assert_identical(*ends)


def test_a_model_that_cannot_take_drawn_weights_is_tried_on_its_own(tmp_path):
    def net(activation):
        def code(net, x):
            torch.linalg.cholesky(net.covariance)
            return net.last(activation(net.first(x)))

        (made := Net(code)).covariance = nn.Parameter(torch.eye(8))
        return made

    fit(tmp_path, net(torch.relu))
    fit(tmp_path, net(torch.relu), epochs=2)
    with pytest.raises(pf.RunFolderError, match=STEP):
        fit(tmp_path, net(torch.tanh), epochs=3)


def test_without_the_probe_only_settings_are_compared(tmp_path):
    fit(tmp_path, between(torch.relu))
    assert len(fit(tmp_path, between(torch.tanh), epochs=2, probe=False).history) == 2
    with pytest.raises(pf.RunFolderError, match="'ReLU' and is now 'Tanh'"):
        fit(tmp_path, Net(middle=nn.Tanh()), epochs=3, probe=False)


def unseeded():
    """Its buffers hold a random vector that training changes, and the optimizer a copy of the weights."""
    net = Net(middle=nn.BatchNorm1d(32), seed=None)
    net.unused = nn.Parameter(torch.randn(3))
    nn.utils.parametrizations.spectral_norm(net.first)
    return {"model": net, "optimizer": pf.optim.chain(pf.optim.adam(), pf.optim.moving_average(0.9))}


def test_other_first_weights_go_on_from_the_checkpoint_but_get_no_finished_result(tmp_path, capsys):
    first = unseeded()
    fit(tmp_path, **first)
    assert capsys.readouterr().err == ""
    with pytest.raises(pf.RunFolderError, match=r"other first weights.*nothing left to train"):
        fit(tmp_path, **unseeded())
    assert_identical(fit(tmp_path, **unseeded(), epochs=2).state, fit(None, **first, epochs=2).state)
    [line] = capsys.readouterr().err.splitlines()
    assert "going on from step 2. The first weights differ" in line


def test_a_resumed_or_finished_run_says_so_in_one_line(tmp_path, capsys):
    step, state = problem()
    for start in (
        lambda length: fit(tmp_path / "fit", steps=length, epochs=None),
        lambda length: list(pf.train(step, state, [examples(4)], length, tmp_path / "train")),
    ):
        for length in (3, 5, 5):
            start(length)
        lines = [line.rpartition(": ")[2] for line in capsys.readouterr().err.splitlines()]
        assert lines == ["going on from step 3", "the run had ended at step 5, so nothing was trained"]


class Labelled(Dataset):
    def __init__(self, corrected=(), size=400):
        self.x, self.y = points(size, dtype=torch.float32)
        self.y[list(corrected)] = (self.y[list(corrected)] + 1) % 3

    def __len__(self):
        return len(self.y)

    def __getitem__(self, index):
        return self.x[index] + torch.randn(4) / 10, int(self.y[index])


class Streamed(IterableDataset):
    def __init__(self, corrected=()):
        self.examples = Labelled(corrected)

    def __iter__(self):
        return map(self.examples.__getitem__, range(400))


def weighted(corrected):
    return DataLoader(Labelled(corrected), 8, sampler=WeightedRandomSampler([1] * 400, 40))


@settings(max_examples=4)
@given(corrected=st.sets(st.integers(0, 399), min_size=1, max_size=3), epochs=st.integers(1, 2))
@pytest.mark.parametrize(
    ("side", "kind"), [("data", Labelled), ("valid", Labelled), ("data", weighted), ("data", Streamed)]
)
def test_corrected_labels_are_refused(tmp_path_factory, side, kind, corrected, epochs):
    fit(folder := tmp_path_factory.mktemp("labels"), **{side: kind(())})
    with pytest.raises(pf.PurefitError, match=r"data\.fingerprint|valid\.fingerprint|contents of|batch"):
        fit(folder, **{side: kind(corrected)}, epochs=epochs)
    assert len(fit(folder, **{side: kind(())}, epochs=2).history) == 2


class Graph:
    __slots__ = ("__dict__", "edges")

    def __init__(self, features, edges):
        self.store, self.edges, self.made_by = {"features": features}, edges, os.getpid()


def graph_loss(params, buffers, graph, key):
    return pf.Loss((graph.store["features"][graph.edges] @ params).square().sum(), len(graph.edges))


@pytest.mark.parametrize("batched", [list, iter, functools.partial(DataLoader, batch_size=None)])
@pytest.mark.parametrize("edit", [(X + 1, torch.arange(3)), (X, torch.arange(1, 4))], ids=["nodes", "edges"])
def test_the_contents_of_graph_batches_count(tmp_path, batched, edit):
    def run(middle, steps):
        graphs = [Graph(X, torch.arange(3)), Graph(*middle), *[Graph(X, torch.arange(3))] * 9]
        optimizer = pf.optim.sgd(0.1)
        step = pf.make_train_step(pf.gradient(graph_loss), optimizer)
        return list(pf.train(step, pf.init_state(torch.ones(4), optimizer), batched(graphs), steps, tmp_path))

    run((X, torch.arange(3)), 4)
    with pytest.raises(pf.PurefitError, match=r"contents of the training data differ|not the one"):
        run(edit, 4)
    assert len(run((X, torch.arange(3)), 5)) == 1


def test_a_stream_with_a_state_is_known_by_its_first_batch_even_once_it_has_moved_on(tmp_path):
    class Counting:
        def __init__(self, shift):
            self.shift, self.done = shift, 0

        def __iter__(self):
            while True:
                self.done += 1
                yield examples(4, self.done + self.shift)

        def state_dict(self):
            return {"done": self.done}

        def load_state_dict(self, state):
            self.done = state["done"]

    def run(stream, steps, folder=tmp_path):
        return list(pf.train(*problem(), stream, steps, folder))[-1]

    run(stream := Counting(0), 3)
    assert_identical(run(stream, 5), run(Counting(0), 5, None))
    with pytest.raises(pf.RunFolderError, match="first batch differs"):
        run(Counting(1), 6)


def test_batches_that_cannot_be_made_again_are_refused_at_the_first_start(tmp_path):
    generator = torch.Generator()
    with pytest.raises(pf.DataError, match="another each time"):
        fit(tmp_path, data=mapped(lambda x: x + torch.randn(4, generator=generator)))


ON_OTHER_HARDWARE = """
import sys, warnings
from tests.loop.identity.test_identity import several_models
warnings.simplefilter("ignore")
several_models(sys.argv[1], 2)
"""


def several_models(folder, epochs):
    images, labels = pf.random.uniform(pf.random.key(0), (16, 3, 12, 12)), torch.arange(16) % 3
    for precision in ("fp32", "bf16"):
        torch.manual_seed(0)
        blocks = [x for n in (3, 16) for x in (nn.Conv2d(n, 16, 3), nn.BatchNorm2d(16), nn.ReLU())]
        encoder = nn.TransformerEncoderLayer(144, 4, 64, batch_first=True)
        for name, layers in {"cnn": blocks, "attention": [nn.Flatten(2), encoder]}.items():
            net = nn.Sequential(*layers, nn.Flatten())
            net.append(nn.Linear(net(images).shape[1], 3))
            place = Path(folder, f"{name}-{precision}")
            fit(place, net, data=(images, labels), metrics=["accuracy"], precision=precision, epochs=epochs)


def test_other_hardware_goes_on(tmp_path):
    several_models(tmp_path, 1)
    narrow = {"ATEN_CPU_CAPABILITY": "default", "ONEDNN_MAX_CPU_ISA": "SSE41", "MKL_CBWR": "COMPATIBLE"}
    command, root = [sys.executable, "-c", ON_OTHER_HARDWARE, tmp_path], Path(__file__).parents[3]
    subprocess.run(command, env=os.environ | narrow | {"OMP_NUM_THREADS": "1"}, cwd=root, check=True)
    assert [pf.checkpoint.steps(folder) for folder in tmp_path.iterdir()] == [[1, 2]] * 4


def stored_run(folder, activation=nn.Tanh, epochs=3):
    """The fixtures are this run after two epochs. Its inputs are exact, so any machine has the same."""
    x, y = torch.arange(40.0).reshape(10, 4) % 7 / 4, torch.arange(10) % 3
    net = Net(middle=nn.Sequential(nn.BatchNorm1d(32), nn.Dropout(0.25), activation()))
    for parameter in net.parameters():
        parameter.data = (torch.arange(parameter.numel()).reshape(parameter.shape) % 5 - 2) / 4
    batches = [(x[:5], y[:5]), (x[5:], y[5:])]
    return fit(folder, pf.from_module(net), "sgd", data=batches, valid=(x, y), epochs=epochs, keep=1)


@pytest.mark.filterwarnings("ignore:.*may round differently")
def test_a_format_2_run_folder_knows_its_run_in_any_release(tmp_path):
    folder = shutil.copytree(Path(__file__).parents[2] / "fixtures" / "run-v2", tmp_path / "run")
    with pytest.raises(pf.RunFolderError, match=STEP):
        stored_run(folder, nn.Softsign)
    resumed, whole = stored_run(folder), stored_run(None)
    assert_close(resumed.state.params, whole.state.params, 1e-5)
    assert timeless(resumed.history) == [pytest.approx(row, rel=1e-5) for row in timeless(whole.history)]


def test_a_folder_with_no_probe_is_judged_by_its_list_and_then_gets_one(tmp_path):
    fit(tmp_path)
    record = json.loads((tmp_path / "run.json").read_text())
    (tmp_path / "run.json").write_text(json.dumps({name: record[name] for name in record.keys() - {"probe"}}))
    with pytest.raises(pf.RunFolderError, match="'ReLU' and is now 'Tanh'"):
        fit(tmp_path, Net(middle=nn.Tanh()))
    fit(tmp_path)
    with pytest.raises(pf.RunFolderError, match=STEP):
        fit(tmp_path, between(torch.tanh))


def test_an_edit_of_a_term_that_is_annealed_from_zero_is_refused(tmp_path):
    def finish(strength):
        def step(state, batch):
            w, t = state["w"], state["t"]
            loss = (w - batch).square().sum() + strength * (t / 100).clamp(max=1) * w.square().sum()
            return {"w": w - 0.01 * (w - batch), "t": t + 1}, {"loss": loss}

        return list(pf.train(step, {"w": torch.ones(3), "t": torch.tensor(0)}, [torch.zeros(3)], 5, tmp_path))

    finish(1.0)
    with pytest.raises(pf.RunFolderError, match="computes something else"):
        finish(4.0)


def test_after_an_edit_that_is_meant_the_folder_belongs_to_the_new_code(tmp_path):
    fit(tmp_path, between(torch.relu), epochs=1)
    with pytest.raises(pf.RunFolderError, match="pass probe=False once"):
        fit(tmp_path, between(torch.tanh), epochs=2)
    fit(tmp_path, between(torch.tanh), epochs=2, probe=False)
    assert len(fit(tmp_path, between(torch.tanh), epochs=3).history) == 3
    with pytest.raises(pf.RunFolderError, match="computes something else"):
        fit(tmp_path, between(torch.relu), epochs=4)


def test_config_takes_paths_and_the_numbers_of_arrays(tmp_path):
    fit(tmp_path, config={"data": Path("a"), "width": torch.tensor(3), "dtype": torch.float32})
    with pytest.raises(pf.RunFolderError, match=r"config\.data was 'a' and is now 'b'"):
        fit(tmp_path, config={"data": Path("b"), "width": 3, "dtype": torch.float32})
    with pytest.raises(pf.WrongTypeError, match="not a set"):
        fit(tmp_path, config={"data": {1}})
