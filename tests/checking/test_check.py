import dataclasses
import functools
import itertools
import linecache
import random
import sys

import numpy as np
import pytest
import torch
from torch import nn

import purefit as pf
from purefit.checking import Fault, Report, Verdict, rounding, values
from purefit.checking.trial import Trial
from purefit.compiler.cpu import build

check = functools.partial(pf.check, backend="eager")
X = pf.random.normal(pf.random.key(0), (16, 4))
CALLS = 0


def start():
    return {"w": X[0].clone(), "count": torch.tensor(0)}


def honest(state, x):
    return {"w": state["w"] - 0.1 * x.mean(0), "count": state["count"] + 1}, {"loss": x.sum()}


def broken(report):
    return {name for name, verdict in vars(report).items() if verdict.faults}


def source(fault):
    file, _, line = fault.line.rpartition(":")
    return linecache.getline(file, int(line)).strip()


def generators():
    return torch.get_rng_state().tolist(), random.getstate(), repr(np.random.get_state()[1:])


def training(net, optimizer, wrap=lambda loss_fn: pf.gradient(loss_fn)):
    model = pf.from_module(net)
    step = pf.make_train_step(wrap(pf.supervised(model, "mse")), optimizer)
    return step, pf.init_state(model.params, optimizer, buffers=model.buffers)


def normalized_net():
    """BatchNorm cancels the first bias, so that its gradient is nothing but rounding."""
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.1), nn.GELU(), nn.Linear(8, 4))


# Honest steps


def test_a_jitted_donating_step_passes_and_all_is_left_as_it_was():
    graphs = []
    step, state = training(normalized_net()[1:3], pf.optim.sgd(0.1))
    jitted = pf.jit(step, donate=True, backend=lambda graph, _: graphs.append(graph) or graph)
    kept, before, tracer = pf.tree.copy(state), generators(), sys.gettrace()
    report = check(jitted, state, (X.repeat(1, 2), X.repeat(1, 2)))
    assert report, report
    torch.testing.assert_close(state, kept, rtol=0, atol=0)
    assert (generators(), sys.gettrace(), graphs) == (before, tracer, [])
    assert not torch.are_deterministic_algorithms_enabled()


def linear_loss(params, buffers, x, key):
    return pf.Loss((pf.random.dropout(key, x, 0.5) @ params).square().sum(), len(x))


def test_accumulating_and_vmapped_steps_pass():
    optimizer, grad_fn = pf.optim.sgd(0.1), pf.gradient(linear_loss)
    states = [pf.init_state(X[seed], optimizer, seed) for seed in range(2)]
    report = check(pf.make_train_step(pf.accumulate(grad_fn), optimizer), states[0], [X[:8], X[8:]])
    assert report, report
    vmapped = torch.func.vmap(pf.make_train_step(grad_fn, optimizer), in_dims=(0, None))
    report = check(vmapped, pf.tree.stack(states), X)
    assert report, report


def test_a_wrapped_jit_is_not_spoiled_and_its_state_not_donated():
    graphs = []
    jitted = pf.jit(honest, donate=True, backend=lambda graph, _: graphs.append(graph) or graph)
    state, _ = jitted(start(), X)
    assert check(lambda state, x: jitted(state, 2 * x), state, X, backend="aot_eager")
    assert jitted(state, X)[0]["count"] == 2 and len(graphs) == 1


def test_nan_and_empty_leaves_equal_themselves():
    state = {"nan": torch.tensor([torch.nan, torch.inf]), "empty": torch.ones(0), "none": None, "name": "a"}
    assert check(lambda state, x: ({**state, "nan": state["nan"] * 2}, {"n": 1.5}), state, X)


# Purity


@dataclasses.dataclass(slots=True)
class Batch:
    x: torch.Tensor
    array: np.ndarray
    tags: set


def write_leaf(state, batch):
    state["w"].mul_(2)


def write_nothing_new(state, batch):
    state["w"].add_(0)


def write_data(state, batch):
    state["w"].data[0] = 5


def replace_leaf(state, batch):
    state["count"] = state["count"] + 1


def add_key(state, batch):
    state["new"] = None


def write_view_of_batch(state, batch):
    batch.x[1].zero_()


def write_array(state, batch):
    batch.array += 1


def replace_field(state, batch):
    batch.x = batch.x * 2


def add_tag(state, batch):
    batch.tags.add("seen")


def draw_torch(state, batch):
    torch.rand(1)


def seed_torch(state, batch):
    torch.manual_seed(0)


def draw_numpy(state, batch):
    np.random.rand()


def draw_python(state, batch):
    random.random()


def set_dtype(state, batch):
    torch.set_default_dtype(torch.float64)


def count_globally(state, batch):
    globals()["CALLS"] = CALLS + 1


def fill_default(state, batch, seen=[]):  # noqa: B006
    seen.append(1)


@pytest.mark.parametrize(
    ("effect", "subject"),
    [
        (write_leaf, "state.w"),
        (write_nothing_new, "state.w"),
        (write_data, "state.w"),
        (replace_leaf, "state.count"),
        (add_key, "state.new"),
        (write_view_of_batch, "batch.x"),
        (write_array, "batch.array"),
        (replace_field, "batch.x"),
        (add_tag, "batch.tags"),
        (draw_torch, "torch's global generator"),
        (seed_torch, "torch's global generator"),
        (draw_numpy, "NumPy's global generator"),
        (draw_python, "Python's global generator"),
        (set_dtype, "torch's default dtype"),
        (count_globally, "CALLS"),
        (fill_default, "seen.0"),
    ],
)
@pytest.mark.filterwarnings("ignore:Dynamo does not know")
def test_a_side_effect_is_named_with_its_line_and_undone(effect, subject):
    def step(state, batch):
        result = honest(state, batch.x)
        effect(state, batch)
        return result

    state, batch, before = start(), Batch(X.clone(), np.zeros(2), set()), generators()
    (fault,) = check(step, state, batch).pure.faults
    assert (fault.subject, fault.line) == (subject, f"{__file__}:{effect.__code__.co_firstlineno + 1}")
    torch.testing.assert_close((state, batch.x), (start(), X), rtol=0, atol=0)
    assert not batch.array.any() and not batch.tags and generators() == before
    assert (CALLS, fill_default.__defaults__, torch.get_default_dtype()) == (0, ([],), torch.float32)


def test_an_ordinary_torch_step_is_impure_and_is_undone():
    net = normalized_net().eval()
    optimizer = torch.optim.SGD(net.parameters(), 0.1, momentum=0.9)
    weights = pf.tree.copy(net.state_dict())

    def step(state, x):
        net.train()
        net(x).square().mean().backward()
        optimizer.step()
        return state, {}

    faults = {fault.subject: fault for fault in check(step, {}, X).pure.faults}
    assert {"net.training", "net.1.running_mean"} <= faults.keys()
    assert sum(fault.problem == "was written in place" for fault in faults.values()) == len(weights)
    assert source(faults["net.training"]) == "net.train()"
    assert source(faults["torch's global generator"]) == "net(x).square().mean().backward()"
    torch.testing.assert_close(net.state_dict(), weights, rtol=0, atol=0)
    assert not any(layer.training for layer in net.modules()) and not optimizer.state
    assert all(leaf.grad is None for leaf in net.parameters())


def test_effects_are_found_inside_a_loss_and_a_module():
    class Noting(nn.Linear):
        def forward(self, x):
            x = x + torch.rand(())  # from the key
            self.sizes.append(len(x))
            return super().forward(x)

    def noisy(loss_fn):
        def grad_fn(*args):
            grads, found = pf.gradient(lambda *args: loss_fn(*args).add(random.random()))(*args)  # likewise
            return grads, found.add(random.random())

        return grad_fn

    net = Noting(4, 4)
    net.sizes = []
    faults = Trial(*training(net, pf.optim.sgd(0.1), noisy), (X, X)).side_effects()
    assert [(fault.subject, source(fault)) for fault in faults] == [
        ("Python's global generator", "return grads, found.add(random.random())"),
        ("Noting.sizes.0", "self.sizes.append(len(x))"),
    ]
    assert net.sizes == []


def test_effects_are_found_in_objects_partials_and_own_generators():
    class Stepper:
        made = 0

        def __init__(self):
            self.draws = torch.Generator(), np.random.default_rng(0), random.Random(0)

        def step(self, state, x, total):
            Stepper.made += 1
            self.last = torch.rand(1, generator=self.draws[0]), self.draws[1].random(), self.draws[2].random()
            total += x.sum() * torch.ones((), requires_grad=True)
            return state, {}

    stepper, total = Stepper(), torch.zeros(())
    faults = Trial(functools.partial(stepper.step, total=total), {}, X).side_effects()
    draws = {f"self.draws.{i}" for i in range(3)}
    assert {fault.subject for fault in faults} == {"Stepper.made", "self.last", "train_step.total", *draws}
    assert (Stepper.made, total, total.requires_grad, list(vars(stepper))) == (0, 0, False, ["draws"])
    assert stepper.draws[1].random() == np.random.default_rng(0).random()


def test_a_step_that_raises_is_undone_too():
    seen, before = [], generators()

    def step(state, x):
        seen.append(torch.rand(1))
        raise KeyError("mine")

    with pytest.raises(KeyError, match="mine"):
        check(step, {}, X)
    assert seen == [] and generators() == before


# Repeatability


def test_a_counter_in_the_closure_breaks_repeating():
    calls = 0

    def step(state, x):
        nonlocal calls
        calls += 1
        return honest(state, x + 10 * calls)

    report = check(step, start(), X)
    assert broken(report) == {"pure", "repeatable", "one_graph"} and calls == 0
    assert str(report.repeatable.faults[0]) == "state.w differs by up to 1 between two calls"
    assert not report.same_compiled and "not repeatable" in report.same_compiled.unchecked


def test_reading_a_global_generator_breaks_repeating_even_if_it_is_put_back():
    def step(state, x):
        with torch.random.fork_rng([]):
            return state, {"noise": torch.rand(2)}

    report = check(step, start(), X)
    assert report.pure and [fault.subject for fault in report.repeatable.faults] == ["logs.noise"]


def test_an_operation_with_no_deterministic_kernel_is_named():
    report = check(lambda state, x: (state.clone().put_(torch.tensor([0, 0]), x), {}), X[0], X[1, :2])
    assert report.pure and str(report.repeatable) == "NO: put_ has no deterministic kernel"


# The state's form


@pytest.mark.parametrize(
    ("old", "change", "message"),
    [
        (X[0], lambda a: a.double(), "state.a was float32 [4] and became float64 [4]"),
        (X[0], lambda a: a[None], "state.a was float32 [4] and became float32 [1, 4]"),
        (None, lambda a: X[0], "state.a was None and became float32 [4]"),
        (0, lambda a: a + 1, "state.a was the Python int 0 and became the Python int 1"),
        ((X, X), list, "state.a was a tuple and became a list"),
        ([], lambda a: [*a, {"b": X}], "state.a.0 was absent and became a dict"),
        (X[0], lambda a: a * nn.Parameter(X[0]), "state.a was float32 [4] and became float32 [4] that req"),
    ],
)
def test_a_change_of_form_is_named(old, change, message):
    (fault,) = check(lambda state, x: ({"a": change(state["a"])}, {}), {"a": old}, X).keeps_form.faults
    assert str(fault).startswith(message)


# Compiling


def test_a_branch_on_a_value_is_named_by_its_line():
    def loss_fn(params, buffers, x, key):
        total = (x @ params).sum()
        if total > 0:
            total = 2 * total
        return pf.Loss(total, len(x))

    optimizer = pf.optim.sgd(0.1)
    report = check(pf.make_train_step(pf.gradient(loss_fn), optimizer), pf.init_state(X[0], optimizer), X)
    assert broken(report) == {"one_graph"} and report.same_compiled
    assert source(report.one_graph.faults[0]) == "if total > 0:"


@pytest.mark.parametrize(
    ("dtype", "error", "passes"),
    [
        (torch.float64, 1e-6, False),
        (torch.float32, 1e-6, True),
        (torch.float32, 1e-2, False),
        (torch.bfloat16, 1e-2, True),
        (torch.bfloat16, 1.0, False),
        (torch.float32, torch.nan, False),
    ],
)
def test_the_tolerance_fits_the_dtype(dtype, error, passes):
    def step(state, x):
        update = 1e-2 * x.to(dtype).mean(0).to(state.dtype)
        return state - update * (1 + error if torch.compiler.is_compiling() else 1), {}

    report = check(step, X[0].to(torch.promote_types(dtype, torch.float32)), X.double())
    assert broken(report) == (set() if passes else {"same_compiled"})


def test_options_reach_jit():
    report = check(lambda state, x: (state.double(), {}), X, X, donate=True)
    assert "must have the form of the old" in str(report.same_compiled)
    with pytest.raises(TypeError, match="donat"):
        check(pytest.fail, X, X, donat=True)


def test_a_backend_that_is_wrong_or_fails_is_caught():
    def off_by_one(graph, inputs):
        return lambda *args: [x if x.is_floating_point() else x + 1 for x in graph(*args)]

    def failing(graph, inputs):
        raise NotImplementedError("no such kernel")

    def drifting(graph, inputs):
        calls = itertools.count()
        return lambda *args: [x + next(calls) for x in graph(*args)]

    state = {**start(), "count": torch.tensor(2**62)}
    assert "between two compiled calls" in str(check(honest, state, X, backend=drifting).same_compiled)
    (fault,) = check(honest, state, X, backend=off_by_one).same_compiled.faults
    assert str(fault) == f"state.count is {2**62 + 1} eager, but {2**62 + 2} compiled"
    assert "no such kernel" in str(check(honest, state, X, backend=failing).same_compiled)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_adams_magnified_rounding_is_no_fault_but_a_wrong_update_is(precision):
    def make(rate, precision=precision):
        net = normalized_net()
        net[2].p = 0.0  # a mask would not follow the examples' order
        return training(net, pf.optim.adam(rate), lambda fn: pf.gradient(pf.with_precision(fn, precision)))

    step, state = make(0.1)
    trial = Trial(step, state, (X, X))
    eager = trial.eager()
    # The same sums in another order, as a compiler would take them.
    reordered = trial.eager((state, (X.flip(0), X.flip(0))))
    if precision == "fp32":
        assert (eager["state.params.0.bias"] - reordered["state.params.0.bias"]).abs().max() > 1e-3
    assert rounding.differences(trial, eager, reordered) == []
    # A compiler may also keep in fp32 what eager code rounds to bf16.
    unrounded = trial.run(make(0.1, "fp32")[0])
    assert rounding.differences(trial, eager, unrounded) == []

    new_state, logs = step(state, (X, X))
    wrong = values.record(state=new_state.replace(params=step(make(0.2)[1], (X, X))[0].params), logs=logs)
    assert "state.params.4.weight" in [fault.subject for fault in rounding.differences(trial, eager, wrong)]


def test_with_no_compiler_nothing_is_claimed(monkeypatch):
    monkeypatch.setattr(build, "has_compiler", lambda: False)
    report = pf.check(honest, start(), X)
    assert not report and not broken(report) and "C++" in report.same_compiled.unchecked


@pytest.mark.inductor
def test_inductors_rounding_under_adam_is_no_fault():
    net = normalized_net()[:2]
    report = pf.check(*training(net, pf.optim.adam(0.1)), (X, X.repeat(1, 2).flip(0)))
    assert report, report


@pytest.mark.gpu
def test_a_gpus_generator_is_watched():
    before = torch.cuda.get_rng_state()
    report = check(lambda state, x: (state + torch.rand_like(state), {}), X.cuda(), None)
    assert report.pure.faults[0].subject == "torch's generator on cuda:0"
    assert torch.equal(torch.cuda.get_rng_state(), before)


# The report and bad input


def test_the_report_prints_the_first_faults_as_plain_text():
    faults = tuple(Fault(f"state.\x1b{i}", "was added", None if i else "a.py:1") for i in range(5))
    assert str(Report(Verdict(faults), Verdict(), Verdict(), Verdict(), Verdict(unchecked="why"))) == (
        "pure           NO: state.\\x1b0 was added (a.py:1)\n"
        "                   state.\\x1b1 was added\n"
        "                   state.\\x1b2 was added\n"
        "                   and 2 more\n"
        "repeatable     yes\n"
        "keeps form     yes\n"
        "one graph      yes\n"
        "same compiled  not checked: why"
    )


@pytest.mark.parametrize(
    ("step", "batch", "backend", "message"),
    [
        ({}, X, "eager", "the step itself"),
        (honest, iter([X]), "eager", r"next\(batches\)"),
        (honest, X, "indctor", "not 'indctor'"),
        (lambda state, x: state, X, "eager", r"must return \(state, logs\).*a dict"),
    ],
)
def test_bad_input_is_named(step, batch, backend, message):
    with pytest.raises((TypeError, ValueError), match=message):
        pf.check(step, start(), batch, backend=backend)
