"""A Python value that changes is never frozen in silence, and never ends a run."""

import collections
import contextvars
import dataclasses
import functools
import itertools
import operator
import random
import threading
import time
import types
import warnings
import weakref

import numpy as np
import pytest
import torch
from torch import nn

import purefit as pf
from purefit.compiler import dispatch
from tests.fit.classifier import fit, network, timeless
from tests.helpers import Graphs, assert_close, assert_identical
from tests.module.common import KEY, Net, build, eager_warnings, normal, training

X = normal(4, 3)
SCALE = 1.0


class Settings:
    shared = 1.0

    def __init__(self):
        self.own = self.w0 = 1.0

    @property
    def computed(self):
        return self.own


class Slotted:
    __slots__ = ("value",)


def by_global(x):
    return x * SCALE


def places():
    """Functions of a value, each with a way to change that."""
    settings, slotted, table, array, cell = Settings(), Slotted(), {"a": [1.0]}, np.ones(2), [torch.ones(())]
    slotted.value, space, free = 1.0, types.SimpleNamespace(), 1.0
    layer = Net(lambda self, x: x * self.config.scale, config=types.SimpleNamespace(scale=1.0))

    def set_free(value):
        nonlocal free
        free = value

    return {
        "closure": (lambda x: x * free, set_free),
        "global": (lambda x: by_global(x), lambda value: globals().update(SCALE=value)),
        "attribute": (lambda x: x * settings.own, functools.partial(setattr, settings, "own")),
        "property": (lambda x: x * settings.computed, functools.partial(setattr, settings, "own")),
        "class": (lambda x: x * settings.shared, functools.partial(setattr, Settings, "shared")),
        "computed name": (
            lambda x: x * getattr(settings, f"w{len(x) - 4}"),
            functools.partial(setattr, settings, "w0"),
        ),
        "new attribute": (
            lambda x: x * getattr(space, "late", 1.0),
            functools.partial(setattr, space, "late"),
        ),
        "slot": (lambda x: x * slotted.value, functools.partial(setattr, slotted, "value")),
        "list in a dict": (lambda x: x * table["a"][0], functools.partial(table["a"].__setitem__, 0)),
        "array": (lambda x: x * float(array.mean()), array.fill),
        "written tensor": (lambda x: x * cell[0], lambda value: cell[0].fill_(value)),
        "replaced tensor": (lambda x: x * cell[0], lambda value: cell.__setitem__(0, torch.tensor(value))),
        "module": (layer, functools.partial(setattr, layer.config, "scale")),
    }


def indirect_places():
    """The same, where the function never names the value, or reaches it through an object of Python's."""
    weights = dataclasses.make_dataclass("Weights", [("kl", float, 1.0)])()
    outer = dataclasses.make_dataclass("Outer", ["inner"])(weights)
    table, local, settings = {"a": 1.0}, threading.local(), Settings()
    chain, get, reference = collections.ChainMap({}, table), table.get, weakref.ref(settings)
    variable, getter = contextvars.ContextVar("scale", default=1.0), operator.attrgetter("inner.kl")
    partial, local.scale, marked = functools.partial(torch.mul, other=1.0), 1.0, torch.ones(())

    def importing(x):
        from tests.compiler import test_guards

        return x * test_guards.SCALE

    def matching(x):
        match weights:
            case weights.__class__(value):
                return x * value

    def with_attribute(x):
        return x * with_attribute.scale

    def with_default(x, *, scale=1.0):
        return x * scale

    with_attribute.scale = marked.scale = 1.0
    set_kl, set_a = functools.partial(setattr, weights, "kl"), functools.partial(table.__setitem__, "a")
    return {
        "import": (importing, lambda value: globals().update(SCALE=value)),
        "astuple": (lambda x: x * dataclasses.astuple(outer)[0][0], set_kl),
        "match": (matching, set_kl),
        "attrgetter": (lambda x: x * getter(outer), set_kl),
        "ChainMap": (lambda x: x * chain["a"], set_a),
        "bound method": (lambda x: x * get("a"), set_a),
        "thread's own": (lambda x: x * local.scale, functools.partial(setattr, local, "scale")),
        "ContextVar": (lambda x: x * variable.get(), variable.set),
        "weak reference": (lambda x: x * reference().own, functools.partial(setattr, settings, "own")),
        "partial": (partial, lambda value: partial.keywords.update(other=value)),
        "function's attribute": (with_attribute, functools.partial(setattr, with_attribute, "scale")),
        "default": (with_default, lambda value: with_default.__kwdefaults__.update(scale=value)),
        "Tensor's attribute": (lambda x: x * marked.scale, functools.partial(setattr, marked, "scale")),
    }


def test_new_code_in_an_old_function_is_seen():
    """That is how a notebook reloads a file."""
    jitted = pf.jit(fn := lambda x: x * 2, backend="eager")
    assert_identical(jitted(X), X * 2)
    fn.__code__ = (lambda x: x * 3).__code__
    assert_identical(jitted(X), X * 3)


def test_a_hook_for_every_module_is_seen():
    jitted = pf.jit(nn.Identity(), backend="eager")
    assert_identical(jitted(X), X)
    with nn.modules.module.register_module_forward_hook(lambda module, inputs, output: output * 2):
        assert_identical(jitted(X), X * 2)
    assert_identical(jitted(X), X)


@pytest.mark.parametrize("name", places() | indirect_places())
def test_a_change_is_seen_wherever_the_value_lies(name):
    fn, change = (places() | indirect_places())[name]
    jitted = pf.jit(fn, backend=(graphs := Graphs()))
    assert_identical(jitted(X), X)
    for value in (2.0, 3.0, 1.0):
        change(value)
        assert_identical(jitted(X), X * value)
    assert len(graphs) == (1 if "tensor" in name else 3)


@pytest.mark.parametrize("compiled", [pf.jit, functools.partial(torch.compile, fullgraph=True)])
def test_a_layers_setting_and_a_number_in_the_loss_are_seen(compiled):
    net, strength = build(lambda: nn.Sequential(nn.Linear(3, 3), nn.Dropout(0.2))), 1.0
    step, state = training(net, lambda output, target: strength * (output - target).square().mean())
    fast = compiled(step, backend="eager")
    for net[1].p, strength in [(0.2, 1.0), (0.6, 1.0), (0.6, 2.0)]:  # noqa: B007
        assert_close(fast(state, (X, X)), step(state, (X, X)))


@pytest.fixture
def traces(monkeypatch):
    made, make = [], dispatch.make_program
    monkeypatch.setattr(
        dispatch, "make_program", lambda *args, **named: made.append(1) or make(*args, **named)
    )
    return made


def test_what_the_function_does_not_read_may_change_freely(traces):
    class Trainer:
        def loss(self, params, buffers, batch, key):
            return pf.Loss((params * batch["x"]).sum() * self.scale, 1)

    trainer = Trainer()
    trainer.scale, trainer.step, trainer.params, trainer.history = 2.0, 0, None, []
    jitted = pf.jit(pf.gradient(trainer.loss), backend="eager")
    for trainer.step in range(20):
        trainer.params = jitted(X, {}, {"x": X, "files": [f"{trainer.step}.png", "b.png"]}, KEY)[0]
        trainer.history.append(trainer.step)
    assert len(traces) == 1


def test_text_that_is_read_counts():
    jitted = pf.jit(lambda x, names: x * len("".join(names)), backend="eager")
    assert [jitted(torch.ones(()), names).item() for names in (["a", "b"], ["abc", "d"])] == [2, 4]


@pytest.mark.parametrize("as_argument", [False, True])
def test_a_value_that_keeps_changing_ends_in_eager_code_after_a_few_traces(traces, as_argument):
    jitted = pf.jit(lambda x, given: x * given * other, backend="eager")
    with eager_warnings() as told:
        for value in range(1, 40):
            other = 1 if as_argument else value
            assert_identical(jitted(X, value if as_argument else 1), X * value)
    assert len(traces) <= 9
    assert len(told) == 1 and ("among its arguments" if as_argument else "other keeps changing") in told[0]


def annealed(run_dir=None, *, compile, event, stop=None):
    def loss(output, target):
        return nn.functional.cross_entropy(output / settings.temperature, target)

    def anneal(now):
        if isinstance(now, pf.hooks.BatchEnd) and now.step == stop:
            raise KeyboardInterrupt
        if isinstance(now, event):
            settings.temperature = 1 + getattr(now, "step", now.epoch) / 10

    settings = types.SimpleNamespace(temperature=1.0)
    with warnings.catch_warnings(action="ignore", category=pf.EagerWarning):
        return fit(
            loss=loss,
            epochs=10,
            batch_size=10,
            hooks=[anneal],
            compile=compile,
            run_dir=run_dir,
            save_every=1,
        )


@pytest.mark.inductor
@pytest.mark.parametrize("event", [pf.hooks.EpochStart, pf.hooks.BatchStart])
def test_a_fit_whose_hook_anneals_a_float_gives_the_eager_result_and_resumes_to_the_bit(event, tmp_path):
    whole = annealed(compile=True, event=event)
    assert_close(whole.state, annealed(compile=False, event=event).state, 1e-9)
    assert not whole.compiled
    for stop in (3, 6):
        with pytest.raises(KeyboardInterrupt):
            annealed(tmp_path, compile=True, event=event, stop=stop)
    resumed = annealed(tmp_path, compile=True, event=event)
    assert_identical(resumed.state, whole.state)
    assert timeless(resumed.history) == timeless(whole.history)


@pytest.mark.inductor
@pytest.mark.parametrize("read", [torch.Tensor.item, torch.Tensor.detach])
def test_a_loss_that_keeps_values_runs_and_keeps_real_ones(read):
    def loss(output, target):
        kept.append(read(output.mean()))
        return nn.functional.cross_entropy(output, target)

    results = []
    for compile in (False, True):
        kept = []
        with eager_warnings() as told:
            run = fit(network(), loss=loss, steps=12, compile=compile)
        results.append(torch.tensor(kept))
        assert (len(told), run.compiled) == (compile, False)
    assert_close(*results, 1e-6)


def impure():
    counter, numbers, own, settings = [0], itertools.count(), random.Random(0), Settings()
    total, generator = torch.zeros(()), np.random.default_rng(0)

    def counting(x):
        counter[0] += 1
        return x + counter[0]

    def noting(x):
        settings.last = x + getattr(settings, "last", 0)
        return settings.last

    return {
        "counter": counting,
        "eval": lambda x: x + eval("SCALE"),
        "tensors in a list": lambda x: x + torch.tensor([total, total + 1]).sum(),
        "new attribute": noting,
        "iterator": lambda x: x + next(numbers),
        "own generator": lambda x: x + own.random(),
        "NumPy's generator": lambda x: x + generator.random(),
        "shuffle": lambda x: x[random.sample(range(4), 4)],
        "tensor": lambda x: x + total.add_(1),
        "list of a tensor": lambda x: x + total.add_(1).tolist(),
    }


@pytest.mark.parametrize("name", impure())
def test_a_function_with_a_state_of_its_own_runs_as_it_does_eagerly(name):
    results = []
    with eager_warnings() as told:
        for fn in (impure()[name], pf.jit(impure()[name], backend="eager")):
            random.seed(0)
            results.append([fn(X) for _ in range(3)])
    assert_identical(*results)
    assert len(told) == 1


def test_printing_and_the_clock_are_not_lost(capsys):
    with eager_warnings() as told:
        talking = pf.jit(lambda x: print(x.shape) or x, backend="eager")
        timed = pf.jit(lambda x: x * 0 + time.perf_counter_ns(), backend="eager")
        talking(X), talking(X)
        assert timed(X)[0, 0] < timed(X)[0, 0]
    assert capsys.readouterr().out == "torch.Size([4, 3])\n" * 2 and len(told) == 2


def test_a_cache_keeps_no_fake_tensor():
    ramp = functools.cache(lambda size: torch.arange(size))
    assert_identical(pf.jit(lambda x: x * ramp(3), backend="eager")(X), X * torch.arange(3))
    assert ramp(3).tolist() == [0, 1, 2]


def test_an_array_too_large_to_watch_is_not_frozen():
    table = np.zeros(2_000_000)
    jitted = pf.jit(lambda x: x + float(table[-1]), backend="eager")
    with pytest.warns(pf.EagerWarning, match="table, which is too large"):
        for table[-1] in (1, 2):
            assert_identical(jitted(X), X + table[-1])


def test_functions_of_one_name_in_one_run_do_not_share_a_limit():
    parts = [pf.jit(lambda x, number=number: x + number, backend="eager") for number in range(12)]
    step = lambda state, batch: (sum(part(state) for part in parts), {})  # noqa: E731
    assert [int(state) for state, _ in pf.train(step, torch.tensor(0), [1, 1])] == [66, 858]


def test_a_mended_mistake_leaves_the_function_compiled():
    jitted, size = pf.jit(lambda x: x.view(size), backend="eager"), 5
    with pytest.raises(RuntimeError, match="invalid for input"):
        jitted(X)
    size = 12
    assert_identical(jitted(X + 1), X.flatten() + 1)


def test_a_flag_that_turns_to_untraceable_code_costs_only_a_few_traces(traces):
    jitted = pf.jit(lambda x: x * (x.sum().item() if reads else 2), backend="eager")
    with eager_warnings() as told:
        for reads in [False] + [True] * 30:
            assert_close(jitted(X), X * (X.sum() if reads else 2))
    assert len(traces) <= 10 and len(told) == 1


def test_a_lazy_module_that_a_function_can_reach_is_not_loaded():
    lazy, asked = types.ModuleType("plugins"), []
    lazy.scale, lazy.__getattr__ = 2.0, lambda name: asked.append(name) or ()
    assert_identical(pf.jit(lambda x: x * lazy.scale, backend="eager")(X), X * 2)
    assert asked == []
