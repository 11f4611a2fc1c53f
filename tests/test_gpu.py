"""Users' own models on a GPU, beside an ordinary loop and beside eager code."""

import dataclasses

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import purefit as pf
from purefit._internal import memory
from tests.helpers import assert_close, assert_identical, fold
from tests.module import test_zoo as zoo
from tests.module.common import Net, build, normal, ordinary_loop, training, values

pytestmark = pytest.mark.gpu
STEPS = 4  # the first compiles, the second captures a CUDA graph, and the others replay it


def on_gpu(tree):
    return pf.tree.to_device(tree, "cuda")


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
