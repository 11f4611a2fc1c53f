import dataclasses
import json
import pickle
import sys
import types

import numpy as np
import pytest
import torch
from rich.console import Console
from torch import nn

import purefit as pf
from purefit.benchmarking import Benchmark, Kernel, Measurement, carrying

ONCE = {"rounds": 1, "calls": 1, "warmup": 0}


class Clock:
    """Time passes only when a function of `taking` is called."""

    def __init__(self):
        self.now, self.log = 0.0, []

    def __call__(self):
        return self.now

    def taking(self, *durations, name=""):
        """A function whose calls last so long. The last duration repeats."""
        left = list(durations)

        def fn():
            self.log.append(name)
            self.now += left.pop(0) if len(left) > 1 else left[0]

        return fn


def counting_backend():
    """A backend, the graphs that it was given, and an entry for each run of one."""
    graphs, runs = [], []

    def backend(graph, inputs):
        graphs.append(graph)
        return lambda *args: (runs.append(1), graph(*args))[1]

    return backend, graphs, runs


def regression(accumulate=False):
    """A step for a 6-5-3 network on 8 examples, and the FLOPs of its products, forward and backward."""
    model = pf.from_module(nn.Sequential(nn.Linear(6, 5), nn.Tanh(), nn.Linear(5, 3)))
    grad_fn, optimizer = pf.gradient(pf.supervised(model, "mse")), pf.optim.sgd(0.1)
    step = pf.make_train_step(pf.accumulate(grad_fn) if accumulate else grad_fn, optimizer)
    state = pf.init_state(model.params, optimizer, buffers=model.buffers)
    batch = torch.ones(8, 6), torch.ones(8, 3)
    flops = 2 * (2 * 8 * 6 * 5) + 3 * (2 * 8 * 5 * 3)  # the input needs no gradient
    return (step, state, [batch, batch], 2 * flops) if accumulate else (step, state, batch, flops)


def test_compile_time_is_apart_from_the_steady_times():
    clock, steady = Clock(), [3.0, 1.0, 50.0, 2.0, 4.0]
    fn = clock.taking(60.0, 20.0, *np.repeat(steady, 2))
    (found,) = pf.benchmark(fn, rounds=5, calls=2, warmup=1, profile=False, flops=12, clock=clock)
    assert (found.name, found.first_call, found.times, found.calls) == ("fn", 60, tuple(steady), 2)
    assert (found.median, found.compile_time, found.flops_per_second) == (3, 57, 4)
    assert found.spread == np.subtract(*np.percentile(steady, [75, 25]))
    assert len(clock.log) == 1 + 1 + 5 * 2
    assert found.peak_memory is None and found.kernels == ()


def test_variants_take_turns_and_none_always_goes_first():
    clock = Clock()
    variants = {name: clock.taking(cost, name=name) for name, cost in zip("abc", (4, 2, 1), strict=True)}
    result = pf.benchmark(variants, rounds=3, calls=1, warmup=0, profile=False, clock=clock)
    assert "".join(clock.log) == "abc" + "abc" + "bca" + "cab"
    assert (result.speedup("c"), result.speedup("a", over="b")) == (4, 0.5)
    assert result[1] is result["b"] and len(result) == 3
    with pytest.raises(KeyError, match=r"'d'.*'a', 'b', 'c'"):
        result["d"]


@pytest.mark.parametrize(
    ("cost", "given", "rounds", "calls"),
    [
        (20e-6, {}, 20, 2500),
        (30.0, {}, 3, 1),
        (0.125, {}, 8, 1),
        (0.01, {"rounds": 4}, 4, 25),
        (1 / 64, {"calls": 8, "seconds": 2}, 16, 8),
    ],
)
def test_rounds_and_calls_fill_the_time(cost, given, rounds, calls):
    clock = Clock()
    (found,) = pf.benchmark(clock.taking(cost), profile=False, clock=clock, **given)
    assert (len(found.times), found.calls) == (rounds, calls)
    assert found.median == pytest.approx(cost)


def test_queued_work_is_timed(monkeypatch):
    clock, queue = Clock(), [100.0]  # left by earlier code, and no part of the first call

    def drain(*_):
        clock.now += sum(queue)
        queue.clear()

    def measure():
        return pf.benchmark(lambda: queue.append(2.0), rounds=2, calls=3, profile=False, clock=clock)[0]

    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "jax", types.SimpleNamespace(block_until_ready=drain))
        by_jax = measure()
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.accelerator, "synchronize", drain)
    for found in (by_jax, measure()):
        assert (found.first_call, found.times) == (2, (2, 2))


def test_a_donating_jax_function_is_carried():
    jax = pytest.importorskip("jax")
    state = {"w": jax.numpy.ones(4)}
    step = jax.jit(lambda state: {"w": state["w"] + 1}, donate_argnums=0)
    (found,) = pf.benchmark(step, state, carry=True, rounds=2, calls=2)
    assert (found.peak_memory, found.flops, found.kernels) == (None, None, ())
    assert state["w"].sum() == 4


def test_each_variant_carries_its_own_state():
    seen = {"alone": [], "first": [], "not": []}

    def alone(state):
        seen["alone"].append(int(state[0]))
        return state[0].add_(1), state[1]

    def first(state):
        seen["first"].append(int(state[0]))
        return (state[0] + 1, state[1]), {}

    state = torch.tensor(0), torch.tensor(0)
    pf.benchmark({"alone": alone, "first": first}, state, carry=True, rounds=2, calls=1, profile=False)
    pf.benchmark(lambda state: seen["not"].append(int(state[0])), state, **ONCE, profile=False)
    assert seen == {"alone": [0, 1, 2, 3, 4], "first": [0, 1, 2, 3, 4], "not": [0, 0]}
    with pytest.raises(ValueError, match="must return it, alone or first"):
        carrying(lambda state: 3, state)()


def test_a_train_state_is_carried_only_by_what_returns_one():
    step, state, batch, _ = regression()
    seen = []

    def watched(state, batch):
        seen.append(int(state.step))
        return step(state, batch)

    variants = {"step": watched, "loss": lambda *args: watched(*args)[1]["loss"]}
    pf.benchmark(variants, state, batch, **ONCE, profile=False)
    pf.benchmark(watched, state, batch, carry=False, **ONCE, profile=False)
    assert seen == [0, 0, 1, 0, 0, 0]


@pytest.mark.parametrize("accumulate", [False, True])
def test_a_donating_step_is_counted_and_stays_compiled(accumulate):
    step, state, batch, flops = regression(accumulate)
    backend, graphs, runs = counting_backend()
    jitted = pf.jit(step, donate=True, backend=backend)
    state, _ = jitted(state, batch)  # a state that the next call would take over
    kept, compiled, runs_per_call = pf.tree.copy(state), len(graphs), len(runs)

    result = pf.benchmark({"eager": step, "jit": jitted}, state, batch, rounds=2, calls=2)
    assert [one.flops for one in result] == [flops, flops]
    torch.testing.assert_close(state, kept, rtol=0, atol=0)
    runs.clear()
    jitted(state, batch)
    assert (len(graphs), len(runs)) == (compiled, runs_per_call) and runs


def test_torch_compile_is_counted_and_stays_compiled():
    backend, graphs, runs = counting_backend()
    compiled = torch.compile(lambda x: (x @ x).relu() @ x[0], backend=backend, fullgraph=True)
    x = torch.ones(4, 4)
    assert pf.benchmark(compiled, x, **ONCE)[0].flops == 2 * 4**3 + 2 * 4**2
    runs.clear()
    compiled(x)
    assert len(graphs) == len(runs) == 1


def test_a_function_that_only_runs_compiled_keeps_its_times():
    def fn(x):
        if not torch.compiler.is_compiling():
            raise MemoryError("too large")
        return x @ x

    with pytest.warns(UserWarning, match="'fn' were not counted.*too large"):
        (found,) = pf.benchmark(torch.compile(fn, backend="eager"), torch.ones(2, 2), **ONCE)
    assert found.flops is None and found.times and found.peak_memory == 16


def test_fused_attention_counts_as_its_two_products():
    x, layer = torch.ones(2, 3, 16, 8), nn.MultiheadAttention(8, 2, batch_first=True).eval()
    assert pf.benchmark(nn.functional.scaled_dot_product_attention, x, x, x, **ONCE)[0].flops == (
        2 * (2 * 6 * 16 * 16 * 8)
    )
    with torch.no_grad():
        (found,) = pf.benchmark(lambda x: layer(x, x, x), x[0], **ONCE)
    assert found.flops == 4 * (2 * 3 * 16 * 8 * 8) + 2 * (2 * 3 * 16 * 16 * 8)
    assert torch.backends.mha.get_fastpath_enabled()


def test_peak_memory_is_the_most_held_at_once():
    def together(x):
        return [x.clone() for _ in range(3)]

    def in_turn(x):
        for _ in range(3):
            x.clone()

    x = torch.ones(1000)
    result = pf.benchmark({"together": together, "in turn": in_turn, "in place": torch.neg_}, x, **ONCE)
    assert [one.peak_memory for one in result] == [12000, 4000, 0]
    assert result[0].flops is None


def test_kernels_and_trace(tmp_path):
    x, path = torch.ones(4, 4), tmp_path / "new" / "trace.json"
    result = pf.benchmark({'a "b"': lambda: x @ x @ x, "../c": x.exp}, **ONCE, trace=path)
    kernels = result[0].kernels
    assert {kernel.name: kernel.calls for kernel in kernels}["aten::mm"] == 2
    assert sorted(kernels, key=lambda kernel: -kernel.seconds) == list(kernels)
    assert sum(kernel.share for kernel in kernels) == pytest.approx(1)

    events = {event.get("name"): event for event in json.loads(path.read_text())["traceEvents"]}
    for variant, operator in (('a "b"', "aten::mm"), ("../c", "aten::exp")):
        assert 0 <= events[operator]["ts"] - events[variant]["ts"] <= events[variant]["dur"]


def test_results_are_plain_and_print_as_tables():
    kernel = Kernel("[red]mm\x07", 2, 0.0015, 0.75)
    slow = Measurement("[/bold]:cat:\x1b[2J\n", 12.002, (0.001, 0.002, 0.003), 5, 3 << 20, 4e8, (kernel,))
    result = Benchmark((slow, Measurement("peer", 2e-5, (2e-5,), 1)))
    assert [line.split() for line in str(result).splitlines()] == [
        line.split()
        for line in [
            "variant compile median spread speed-up peak memory FLOP/s",
            r"[/bold]:cat:\x1b[2J\n 12.0 s 2.00 ms 1.00 ms 1.00x 3.00 MiB 200 G",
            "peer 0 20.0 µs - 100.00x - -",
            "",
            "variant kernel calls time share",
            r"[/bold]:cat:\x1b[2J\n [red]mm\x07 2 1.50 ms 75%",
        ]
    ]
    console = Console(width=120, color_system=None)
    with console.capture() as captured:
        console.print(result[1])
    assert captured.get().split() == ["variant", "compile", "median", "peer", "0", "20.0", "µs"]
    assert pickle.loads(pickle.dumps(result)) == result
    assert json.loads(json.dumps(dataclasses.asdict(result)))["measurements"][1]["times"] == [2e-5]
    with pytest.raises(dataclasses.FrozenInstanceError):
        slow.calls = 1


@pytest.mark.parametrize(
    ("fn", "options", "message"),
    [
        (torch.ones(1), {}, "not Tensor"),
        ({}, {}, "empty"),
        ({1: print}, {}, "name must be a string"),
        ({"a": 1}, {}, "'a' must be a function"),
        (pytest.fail, {"rounds": 0}, "rounds must be"),
        (pytest.fail, {"calls": 1.5}, "calls must be"),
        (pytest.fail, {"warmup": -1}, "warmup must be"),
        (pytest.fail, {"seconds": float("nan")}, "seconds must be"),
        (pytest.fail, {"flops": 0}, "flops must be"),
        (pytest.fail, {"carry": True}, "needs the state"),
        (pytest.fail, {"trace": "trace.json", "profile": False}, "needs profile=True"),
        (pytest.fail, {"trace": "."}, "must name a file"),
    ],
)
def test_bad_input_is_named(fn, options, message):
    with pytest.raises((pf.WrongTypeError, pf.ConfigError), match=message):
        pf.benchmark(fn, **options)


@pytest.mark.gpu
def test_a_gpu_gives_its_own_memory_and_kernels():
    x = torch.ones(1024, 1024, device="cuda")
    (found,) = pf.benchmark(lambda: (x @ x).relu(), rounds=2, calls=2)
    assert found.flops == 2 * 1024**3 and found.peak_memory >= 2 * x.nbytes
    assert found.kernels and not any(kernel.name.startswith("aten::") for kernel in found.kernels)


def test_an_error_of_a_variant_comes_through_with_its_name():
    with pytest.raises(ValueError, match="variant 'mine'"):
        pf.benchmark({"mine": lambda: int("x")})
