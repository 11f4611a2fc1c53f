import gc
import itertools
import os
import subprocess
import sys
import warnings

import pytest
import torch

import purefit as pf
from tests.helpers import Graphs, assert_close, assert_identical, examples, fold, problem, squared_error


def live_tensors():
    gc.collect()
    return sum(type(found) is torch.Tensor for found in gc.get_objects())


def test_a_thousand_steps_with_a_warm_up_take_one_graph_and_flat_memory():
    step, state = problem()
    jitted, batches = pf.jit(step, backend=(graphs := Graphs())), pf.data.batches(examples(64), 8)
    counts = []
    for current, _ in pf.train(jitted, state, batches, 1000):
        if current.step % 200 == 0:
            counts.append(live_tensors())
    assert len(graphs) == 1
    assert len(set(counts)) == 1


def test_new_hyperparameters_and_a_restored_state_need_no_new_graph(tmp_path):
    step, state = problem()
    jitted, batch = pf.jit(step, backend=(graphs := Graphs())), examples(8)
    state, _ = jitted(state, batch)
    pf.checkpoint.save(tmp_path, state.step, state)
    state = pf.checkpoint.restore(tmp_path, state)
    state = state.replace(opt_state=pf.optim.with_hyperparameters(state.opt_state, learning_rate_scale=0.0))
    assert_identical(jitted(state, batch)[0].params, state.params)
    assert len(graphs) == 1


@pytest.mark.parametrize("donate", [False, True])
@pytest.mark.parametrize("wrapped", [False, True])
def test_accumulation_is_two_graphs_of_one_size_for_any_number_of_micro_batches(donate, wrapped):
    step, first = problem(accumulate=True)

    def with_more_logs(state, batch):
        new_state, logs = step(state, batch)
        return new_state, {
            **logs,
            "moved": pf.tree.norm(pf.tree.map(torch.sub, new_state.params, state.params)),
        }

    chosen, sizes = with_more_logs if wrapped else step, []
    for counts in ([2, 2, 1], [30, 3]):
        jitted = pf.jit(chosen, donate, backend=(graphs := Graphs()))
        state = expected = first
        for count in counts:
            window = [examples(4, seed) for seed in range(count)]
            (state, logs), (expected, expected_logs) = jitted(state, window), chosen(expected, window)
            assert_close((state, logs), (expected, expected_logs))
        sizes.append(list(graphs))
    assert len(sizes[0]) == 2 and sizes[0] == sizes[1]


def test_accumulation_holds_one_micro_batch_at_a_time():
    counts, calls = [], itertools.count()

    def backend(graph, inputs):
        def run(*arguments):
            if next(calls) in (3, 11):
                counts.append(live_tensors())
            return graph.forward(*arguments)

        return run

    step, state = problem(accumulate=True)
    pf.jit(step, backend=backend)(state, [examples(4)] * 12)
    assert counts[0] == counts[1]


def test_a_step_that_is_built_anew_in_each_call_is_compiled_once():
    def step(state, batch):
        return pf.make_train_step(pf.accumulate(pf.gradient(squared_error)), optimizer)(state, batch)

    optimizer = pf.optim.sgd(0.1)
    state = pf.init_state(problem()[1].params, optimizer)
    fold(pf.jit(step, backend=(graphs := Graphs())), state, [[examples(4)] * 2] * 3)
    assert len(graphs) == 2


def test_a_vmapped_accumulating_step_is_compiled():
    step, _ = problem(accumulate=True)
    sweep, window = torch.func.vmap(step, (0, None)), [examples(4), examples(4, 1)]
    states = pf.tree.stack([problem(seed=seed)[1] for seed in range(2)])
    assert_close(pf.jit(sweep, backend=(graphs := Graphs()))(states, window), sweep(states, window))
    assert len(graphs) == 1


def test_many_jitted_functions_do_not_share_a_limit():
    for number in range(12):
        assert (
            pf.jit(lambda x, number=number: x + number, backend="eager")(torch.zeros(number + 1))[0] == number
        )


def test_a_number_that_the_function_closes_over_is_never_stale():
    factor = 2.0
    jitted = pf.jit(lambda x: x * factor, backend="eager")
    assert jitted(torch.ones(())) == 2
    factor = 3.0
    assert jitted(torch.ones(())) == 3


def global_settings():
    return (
        torch.are_deterministic_algorithms_enabled(),
        torch.is_deterministic_algorithms_warn_only_enabled(),
        torch.utils.deterministic.fill_uninitialized_memory,
        torch.backends.cudnn.benchmark,
        torch.get_rng_state().tolist(),
        torch.get_num_threads(),
        torch.get_float32_matmul_precision(),
    )


@pytest.mark.parametrize("mode", ["default", "warn"])
def test_kernels_are_deterministic_inside_and_settings_are_restored_after(mode, monkeypatch):
    inside = []

    def backend(graph, inputs):
        return lambda *arguments: (inside.append(global_settings()[:4]), graph.forward(*arguments))[1]

    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    torch.set_deterministic_debug_mode(mode)
    try:
        before, jitted = global_settings(), pf.jit(lambda x: x @ x, backend=backend)
        jitted(torch.ones(2, 2))
        with pytest.raises(RuntimeError):
            jitted(torch.ones(2, 3))
        assert global_settings() == before
    finally:
        torch.set_deterministic_debug_mode("default")
    assert inside == [(True, False, False, False)]


def test_an_operation_without_a_deterministic_kernel_names_itself_and_the_way_out():
    def put(x):
        return x.put(torch.tensor([0, 0]), torch.ones(2))

    with pytest.raises(RuntimeError, match=r"(?s)put_.*deterministic=False"):
        pf.jit(put, backend="eager")(torch.zeros(2))
    assert pf.jit(put, deterministic=False, backend="eager")(torch.zeros(2)).tolist() == [1, 0]


def test_a_loss_that_cannot_be_one_graph_trains_and_is_reported_once():
    def branching(params, buffers, batch, key):
        x, y = batch
        return squared_error(params, buffers, (x, y if y.sum() > 0 else -y), key)

    (step, state), batches = problem(branching), [examples(4, seed) for seed in range(4)]
    with warnings.catch_warnings(record=True) as told:
        warnings.simplefilter("always")
        assert_close(
            fold(pf.jit(step, backend=(graphs := Graphs())), state, batches), fold(step, state, batches)
        )
    [message] = [str(warning.message) for warning in told if warning.category is pf.EagerWarning]
    assert "branching" in message and "test_jit.py" in message
    assert len(graphs) == 1  # the update


def test_a_mistake_raises_its_own_error_and_later_calls_are_still_compiled():
    step, state = problem()
    jitted = pf.jit(step, backend=(graphs := Graphs()))
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied") as raised:
        jitted(state, (torch.ones(4, 5, dtype=torch.float64), torch.ones(4)))
    assert type(raised.value) is RuntimeError and raised.value.__context__ is None
    jitted(state, examples(4))
    assert len(graphs) == 1


def test_without_a_compiler_it_runs_eagerly_and_says_so_once():
    script = (
        "import warnings, torch, purefit as pf; warnings.simplefilter('always');"
        "print([pf.jit(lambda x: x + n, donate=True)(torch.ones(())).item() for n in range(3)])"
    )
    environment = {**os.environ, "CXX": "no-such-compiler"}
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert done.stdout == "[1.0, 2.0, 3.0]\n"
    assert done.stderr.count("no C++ compiler") == 1


@pytest.mark.inductor
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("donate", "accumulate"), [(True, False), (False, True)])
def test_generated_code_equals_eager_and_repeats_to_the_bit(device, donate, accumulate):
    step, state = problem(accumulate=accumulate)
    batches = [examples(8, seed) for seed in range(12)]
    batches[4] = (batches[4][0], batches[4][1] * torch.nan)
    batches = [[batch, examples(8)] for batch in batches] if accumulate else batches
    state, batches = pf.tree.to_device((state, batches), device)
    jitted = pf.jit(step, donate)
    # The logs are read only at the end, by when a CUDA graph has reused its outputs many times.
    runs = [list(pf.train(chosen, state, batches)) for chosen in (jitted, jitted, step)]
    assert_identical(runs[0][-1], runs[1][-1])
    assert_close(runs[0][-1], runs[2][-1], 1e-9)
    assert_close([logs for _, logs in runs[0][:4]], [logs for _, logs in runs[2][:4]], 1e-9)
