"""Users' own models on a GPU, beside an ordinary loop and beside eager code."""

import dataclasses
from contextlib import contextmanager

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.profiler import ProfilerActivity, profile
from torch.utils.checkpoint import checkpoint

import purefit as pf
from purefit._internal import memory
from purefit.nn.attention_dropout import launching
from tests.compiler.cuda import cases
from tests.helpers import assert_close, assert_identical, fold, with_gradients
from tests.module import attention_cases
from tests.module import test_zoo as zoo
from tests.module.common import Net, build, normal, ordinary_loop, training, values

pytestmark = pytest.mark.gpu
STEPS = 4  # the first compiles, the second captures a CUDA graph, and the others replay it


def on_gpu(tree):
    return pf.tree.to_device(tree, "cuda")


def peak_bytes(fn):
    """The most memory that a call takes, beside what was taken before it."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    fn()
    return torch.cuda.max_memory_allocated() - before


def differentiated(fn, inputs):
    return with_gradients(lambda *inputs: fn(*inputs).cpu(), inputs)


def events_of(fn):
    with profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA]) as recorded:
        fn()
        torch.cuda.synchronize()
    return recorded.events()


@contextmanager
def refusing_waits():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("name", ["cnn", "padded", "lstm", "gru", "buffered", "tied", "partly_fixed"])
def test_a_module_trains_as_in_an_ordinary_loop(name):
    make, inputs, _ = zoo.ZOO[name]
    net, batches = build(make).cuda(), on_gpu([(inputs, normal(4, 3, seed=seed)) for seed in range(STEPS)])
    expected = on_gpu(ordinary_loop(net, batches))
    step, state = training(net)
    for run in step, pf.jit(step, donate=True):
        assert_close(on_gpu(values(net, fold(run, state, batches))), expected, 1e-9)


def test_dropout_inside_an_lstm_follows_the_key():
    net = build(lambda: Net(lambda self, x: self.cell(x)[0][-1], cell=nn.LSTM(4, 3, 2, dropout=0.5))).cuda()
    step, state = training(net)
    batches = on_gpu([(normal(5, 4, 4), normal(4, 3))] * STEPS)
    with pytest.warns(pf.EagerWarning, match="cuDNN"):
        assert_close(fold(pf.jit(step), state, batches), fold(step, state, batches), 1e-9)


def test_inputs_may_move_and_lie_at_any_address_and_be_written_to():
    def halve(x, y):
        return (x.mul_(0.5) @ y).tanh() + y

    memory, jitted = normal(4000).cuda(), pf.jit(halve)
    for start in 0, 0, 0, 1, 1, 512, 7, 1024, 3, 3:
        x, y = memory[start : start + 400].view(20, 20), normal(20, 20, seed=start).cuda()
        expected = halve(written := x.clone(), y)
        assert_close((jitted(x, y), x), (expected, written), 1e-9)


@pytest.mark.parametrize("compile", [False, True])
def test_a_large_model_is_updated_in_place_and_its_frozen_weights_exist_once(compile, tmp_path):
    net = build(lambda: nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(4)))).cuda()
    net[0].requires_grad_(False)
    batches, kept = on_gpu([(normal(8, 1024), normal(8, 1024, seed=1))] * STEPS), []
    keep = pf.hooks.PerEpoch(lambda event: kept.append(getattr(event, "state", None)))
    options = {"hooks": [keep], "run_dir": tmp_path, "compile": compile}
    run = pf.fit(net, pf.optim.sgd(0.1), "mse", batches, epochs=2, **options)
    assert_close(values(net, next(filter(None, kept))), ordinary_loop(net, batches), 1e-9)
    assert_close(values(net, run.state), ordinary_loop(net, batches * 2), 1e-9)
    assert_identical((run.best_state, pf.checkpoint.restore(tmp_path, run.state)), (run.state, run.state))
    assert memory.is_shared(run.state.buffers["0.weight"], net[0].weight)


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_fused_attention_compiles_and_repeats(precision, masked):
    def forward(self, x):
        query, key, value = self.layer(x).view(4, 32, 3, 2, 16).permute(2, 0, 3, 1, 4)
        mask = x[:, None, None, :, 0] > -1 if masked else None
        return functional.scaled_dot_product_attention(query, key, value, mask, is_causal=not masked)

    net = build(lambda: Net(forward, layer=nn.Linear(8, 96))).float().cuda()
    step, state = training(net, precision=precision)
    batches, jitted = on_gpu([(normal(4, 32, 8), normal(4, 2, 32, 16))] * STEPS), pf.jit(step, donate=True)
    assert_identical(compiled := fold(jitted, state, batches), fold(jitted, state, batches))
    assert_close(compiled, fold(step, state, batches), 1e-2 if precision == "bf16" else 1e-5)


@pytest.mark.parametrize(("name", "precision"), [("gpt2", "bf16"), ("bert", "fp32")])
def test_a_transformers_model_with_dropout_compiles_and_repeats(name, precision):
    def loss(output, target):
        return functional.cross_entropy(output.logits.flatten(0, 1), target.flatten())

    inputs = {"input_ids": zoo.TOKENS, "attention_mask": (zoo.TOKENS != 6).long()}
    batches = on_gpu([(inputs, zoo.TOKENS.flip(0))] * STEPS)
    net = build(lambda: zoo.from_transformers(name)).float().cuda()
    step, state = training(net, loss, precision=precision)
    jitted = pf.jit(step, donate=True)
    compiled = fold(jitted, state, batches)
    assert_identical(fold(jitted, state, batches), compiled)
    assert_close(compiled, fold(step, state, batches), 0.1 if precision == "bf16" else 1e-4)


@pytest.mark.parametrize("recompute", [pf.remat, lambda fn: lambda x: checkpoint(fn, x, use_reentrant=False)])
def test_a_recomputed_block_with_dropout_gets_the_eager_gradient(recompute):
    block = nn.Sequential(nn.Linear(3, 3), nn.Dropout(0.25), nn.Tanh())
    step, state = training(Net(lambda self, x: recompute(self.block)(x), block=block).double().cuda())
    batches = on_gpu([(normal(4, 3), normal(4, 3, seed=1))] * STEPS)
    assert_close(fold(pf.jit(step, donate=True), state, batches), fold(step, state, batches), 1e-9)


@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.parametrize("shape", [(5,), (5, 6)])
def test_cross_entropy_of_each_position(shape, compile):
    net = build(lambda: (nn.Conv1d if len(shape) == 1 else nn.Conv2d)(2, 3, 1))
    batches = [(normal(4, 2, *shape), normal(4, 3, *shape, seed=1).argmax(1))] * STEPS
    run = pf.fit(net, pf.optim.sgd(0.1), "cross_entropy", batches, epochs=1, device="cuda", compile=compile)
    expected = ordinary_loop(net, batches, functional.cross_entropy)
    assert_close(pf.tree.to_device(run.model.params, "cpu"), expected, 1e-9)


def test_a_gradient_passes_through_several_calls_of_one_jitted_function():
    def layer(w, x):
        return (x @ w).tanh()

    def gradient(fn):
        w, x = normal(3, 3).cuda().requires_grad_(), normal(4, 3).cuda()
        for _ in range(STEPS):
            x = fn(w, x)
        return torch.autograd.grad(x.sum(), w)

    assert_close(gradient(pf.jit(layer)), gradient(layer), 1e-9)


def test_results_in_a_dataclass_outlast_the_next_replay():
    @dataclasses.dataclass
    class Result:
        value: torch.Tensor

    jitted = pf.jit(lambda x: Result(x * 2 + 1))
    results = [jitted(torch.full((3,), float(number), device="cuda")) for number in range(STEPS)]
    assert [one.value[0].item() for one in results] == [2 * number + 1 for number in range(STEPS)]


def test_sparse_batches_train():
    net = build(lambda: Net(lambda self, x: torch.sparse.mm(x, self.w), w=nn.Parameter(normal(3, 3))))
    batches = [(normal(4, 3).relu().to_sparse(), normal(4, 3, seed=1))] * 2
    run = pf.fit(net, pf.optim.sgd(0.1), "mse", batches, epochs=1, device="cuda")
    assert_close(pf.tree.to_device(run.model.params, "cpu"), ordinary_loop(net, batches), 1e-9)


@pytest.mark.parametrize("compile", [False, True])
def test_a_fit_of_arrays_on_the_gpu_resumes_to_the_bit(compile, tmp_path):
    net, data = build(lambda: zoo.cnn(0.25)).float().cuda(), on_gpu((normal(32, 3, 4, 4), normal(32, 3)))

    def fit(epochs, run_dir=None):
        options = {"batch_size": 8, "precision": "bf16", "compile": compile}
        return pf.fit(net, "adamw", "mse", data, data, epochs=epochs, run_dir=run_dir, **options)

    fit(1, tmp_path)
    assert_identical(fit(3, tmp_path).state, (whole := fit(3)).state)
    assert whole.compiled == compile
    assert pf.predict(whole.model, data[0]).shape == (32, 3)


@pytest.mark.parametrize("donate", [False, True])
def test_a_step_neither_copies_frozen_weights_nor_waits(donate):
    net, batch = cases.partly_frozen("cuda")
    step, state = training(net)
    jitted = pf.jit(step, donate=donate)
    state = fold(jitted, state, [batch] * STEPS)
    with refusing_waits():
        assert peak_bytes(lambda: jitted(state, batch)) < net[0].weight.nbytes


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_translation_update_has_few_launches_outside_its_graphs(precision):
    step, first, batch = cases.translation("cuda", precision)
    jitted = pf.jit(step, donate=True, dynamic=False)
    tolerance = 0.05 if precision == "bf16" else 1e-4
    expected = step(pf.tree.to_device(first, "cpu"), pf.tree.to_device(batch, "cpu"))[1]
    assert_close(pf.tree.to_device(jitted(first, batch)[1], "cpu"), expected, tolerance)
    state = fold(jitted, first, [batch] * 4 * STEPS)
    names = [event.name for event in events_of(lambda: jitted(state, batch))]
    assert names.count("cudaGraphLaunch") >= 7
    launches = [name for name in names if "LaunchKernel" in name or name.startswith("cudaMemcpy")]
    assert len(launches) <= 40


def test_the_moving_average_of_a_leaf_is_one_launch():
    def kernels(leaves):
        optimizer, params = pf.optim.moving_average(), [normal(1000).cuda() for _ in range(leaves)]
        arguments = pf.tree.copy(params), optimizer.init(params), params
        average = pf.jit(lambda *arguments: optimizer.update(*arguments)[1])
        for _ in range(STEPS):
            average(*arguments)
        events = events_of(lambda: average(*arguments))
        return sum(x.device_type.name == "CUDA" and x.name.startswith("triton") for x in events)

    assert kernels(5) - kernels(2) == 3


@pytest.mark.filterwarnings("error:attention with dropout")
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.1)])
@pytest.mark.parametrize("name", attention_cases.CASES)
def test_attention_with_dropout_has_the_masks_of_the_cpu(name, dtype, tolerance):
    case = attention_cases.CASES[name]
    attend, inputs = attention_cases.prepared(case, dtype, "cuda")
    assert_identical(found := differentiated(attend, inputs), differentiated(attend, inputs))
    expected = with_gradients(*attention_cases.prepared(case, torch.float32))
    assert_close(pf.tree.cast(pf.tree.to_device(found, "cpu"), torch.float32), expected, tolerance)


@pytest.mark.parametrize("dropout", [False, True])
def test_attention_takes_less_memory_than_its_scores(dropout):
    if dropout and not launching.runs_on(torch.device("cuda")):
        pytest.skip("needs Triton, and Ampere or newer")
    case = attention_cases.Case(4096, 4096, 8, (32, 32), options={"is_causal": True})
    attend, inputs = attention_cases.prepared(case, torch.bfloat16, "cuda")
    mask = torch.ones(1, 4096, dtype=torch.bool, device="cuda")
    attend = attend if dropout else lambda *inputs: pf.nn.attend(*inputs, mask)
    scores_bytes = 2 * 8 * 4096**2 * 2
    assert peak_bytes(lambda: differentiated(attend, inputs)) < scores_bytes / 2


@pytest.mark.filterwarnings("error:attention with dropout")
@pytest.mark.parametrize("recompute", [lambda fn: fn, pf.remat], ids=["stored", "remat"])
def test_a_replayed_step_draws_the_attention_masks_of_its_own_key(recompute):
    layer = build(lambda: nn.TransformerEncoderLayer(32, 2, 32, dropout=0.25, batch_first=True)).float()
    step, state = training(net := Net(lambda self, x: recompute(self.layer)(x), layer=layer))
    batches = [(normal(2, 70, 32).float(), normal(2, 70, 32, seed=1).float())] * STEPS
    expected = on_gpu(fold(step, state, batches))
    (step, state), batches = training(net.cuda()), on_gpu(batches)
    jitted = pf.jit(step, donate=True)
    assert_close(compiled := fold(jitted, state, batches), expected, 1e-4)
    assert_identical(fold(jitted, state, batches), compiled)
    with refusing_waits():
        jitted(compiled, batches[0])


@pytest.mark.parametrize("by_layer", [True, False])
def test_a_uniform_draw_has_the_bits_of_the_cpu(by_layer):
    def draw(key):
        return pf.random.uniform(key, 10_000, -0.3, 0.9)

    assert_identical(pf.jit(draw, by_layer=by_layer)(pf.random.key(0, "cuda")).cpu(), draw(pf.random.key(0)))


def test_one_program_takes_any_length():
    step, state = training(build(lambda: nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 3))).cuda())
    batches = on_gpu([(normal(rows, 3), normal(rows, 3, seed=1)) for rows in (4, 7, 5, 9)])
    assert_close(fold(pf.jit(step, dynamic=True), state, batches), fold(step, state, batches), 1e-9)


def test_batches_of_data_that_lies_on_the_gpu_cost_no_wait():
    data = normal(32, 3)
    batches = pf.data.batches(data.cuda(), 8)
    with refusing_waits():
        found = list(batches.epoch())
    assert_identical(found, on_gpu(list(pf.data.batches(data, 8).epoch())))
