import functools
import weakref

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import purefit as pf
from purefit.translation import ModelConfig, packing
from purefit.translation import model as transformer
from tests.distributed.launch import torchrun
from tests.helpers import (
    Graphs,
    assert_close,
    assert_identical,
    examples,
    fold,
    mlp_params,
    noisy_error,
    squared_error,
)

KEY, PARAMS = pf.random.key(0), mlp_params()


def by_loop(loss_fn, params, buffers, batch):
    """Each example's gradient and loss, by autograd."""
    rows = []
    for index, key in enumerate(pf.random.split(KEY, len(pf.tree.leaves(batch)[0]))):
        leaves = pf.tree.map(lambda x: x.clone().requires_grad_(), params)
        total = loss_fn(leaves, buffers, pf.tree.map(lambda x, i=index: x[i : i + 1], batch), key).total
        total.backward()
        rows.append((pf.tree.map(lambda x: x.grad, leaves), total.detach()))
    return pf.tree.stack(rows)


def as_matrix(grads):
    return torch.cat([leaf.flatten(1) for leaf in pf.tree.leaves(grads)], 1)


@settings(max_examples=15)
@given(st.integers(1, 7), st.none() | st.integers(1, 8), st.floats(0.1, 10))
def test_gradients_norms_and_clipping_equal_a_loop_for_any_chunks(count, chunk_size, max_norm):
    arguments = PARAMS, {}, examples(count, count), KEY
    expected, totals = by_loop(noisy_error, *arguments[:3])
    grads, losses = pf.per_example.gradients(noisy_error, chunk_size=chunk_size)(*arguments)
    assert_close((grads, losses.total, losses.weight), (expected, totals, torch.ones_like(totals)))
    norms = as_matrix(expected).norm(dim=1)
    assert_close(pf.per_example.norms(noisy_error, chunk_size=chunk_size)(*arguments)[0], norms)

    summed, loss = pf.per_example.clipped(noisy_error, max_norm, chunk_size=chunk_size)(*arguments)
    factors = (max_norm / norms).clamp(max=1)
    assert_close(summed, pf.tree.map(lambda each: torch.tensordot(factors, each, 1), expected))
    logged = {"example_norm": norms, "clipped": (factors < 1).double(), "absolute_error": totals.sqrt()}
    assert_close((loss.value, loss.metric_values()), pf.tree.map(torch.mean, (totals, logged)))


def test_only_one_chunk_of_gradients_is_in_memory():
    held, largest = [], []

    class Watch(torch.utils._python_dispatch.TorchDispatchMode):  # noqa: SLF001
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor):
                held.append(weakref.ref(result.untyped_storage()))
                largest.append(sum(x.nbytes() for x in {ref() for ref in held} if x is not None))
            return result

    def peak(make, count):
        held.clear(), largest.clear()
        function = make(lambda w, _, x, key: pf.Loss((x @ w).square().sum(), 1), chunk_size=4)
        weights, x = torch.ones(4, 1000), torch.ones(count, 4)
        with Watch():
            function(weights, {}, x, KEY)
        return max(largest)

    for make in (pf.per_example.norms, functools.partial(pf.per_example.clipped, max_norm=1.0)):
        assert peak(make, 24) < 1.2 * peak(make, 8)
    assert peak(pf.per_example.gradients, 24) > 1.5 * peak(pf.per_example.gradients, 8)


class Tagger(nn.Module):
    def __init__(self, dropout, need_weights):
        super().__init__()
        self.embedding, self.output = nn.Embedding(9, 4), nn.Linear(4, 9)
        self.attention = nn.MultiheadAttention(4, 2, dropout, batch_first=True)
        self.register_buffer("positions", torch.randn(4, 4))
        self.need_weights = need_weights

    def forward(self, tokens):
        x = self.embedding(tokens) + self.positions
        x = x + self.attention(x, x, x, key_padding_mask=tokens == 0, need_weights=self.need_weights)[0]
        heads = x[:, None]
        x = nn.functional.scaled_dot_product_attention(heads, heads, heads, (tokens != 0)[:, None, None])
        return self.output(x[:, 0]).mT


TOKENS = torch.tensor([[1, 2, 3, 4], [5, 6, 0, 0], [7, 0, 0, 0]])


def tagger(dropout=0.0, need_weights=False, metrics=()):
    torch.manual_seed(0)
    model = pf.from_module(Tagger(dropout, need_weights).double())
    return pf.supervised(model, nn.CrossEntropyLoss(ignore_index=0), metrics), model.params, model.buffers


@pytest.mark.filterwarnings("error:.*batching rule")
@pytest.mark.parametrize(("dropout", "need_weights"), [(0.0, False), (0.3, False), (0.3, True)])
def test_torchs_attention_with_padding_masks(dropout, need_weights):
    loss_fn, params, buffers = tagger(dropout, need_weights)
    expected, _ = by_loop(loss_fn, params, buffers, (TOKENS, TOKENS))
    padded = nn.functional.pad(TOKENS, (0, 0, 0, 1))  # a row of padding alone, which has no weight
    grads, losses = pf.per_example.gradients(loss_fn, chunk_size=3)(params, buffers, (padded, padded), KEY)
    assert_close(as_matrix(grads), nn.functional.pad(as_matrix(expected), (0, 0, 0, 1)))
    assert losses.weight.tolist() == [4, 2, 1, 0]


def test_the_translation_model():
    config = ModelConfig(
        20, width=8, heads=2, feed_forward=8, encoder_layers=1, decoder_layers=1, dropout=0.3
    )
    params = pf.tree.cast(transformer.init(KEY, config), torch.float64)
    batch = packing.make_batch([[([5, 6, 7], [8])], [([9], [10, 11, 12])], [([13], [14])]])
    loss_fn = transformer.make_loss(config, 0.1)
    grads, losses = pf.per_example.gradients(loss_fn, chunk_size=2)(params, {}, batch, KEY)
    assert_close((grads, losses.total), by_loop(loss_fn, params, {}, batch))


def test_a_bound_that_no_example_reaches_gives_the_plain_gradient_and_metrics():
    metrics = [lambda scores, _: scores.mean(), pf.metrics.over_epoch(lambda s, _: s.flatten()[-1], "last")]
    loss_fn, params, buffers = tagger(metrics=metrics)
    results = []
    for grad_fn in (pf.per_example.clipped(loss_fn, 1e9, chunk_size=2), pf.gradient(loss_fn)):
        grads, loss = grad_fn(params, buffers, (TOKENS, TOKENS), KEY)
        (tally := pf.metrics.Tally()).add(loss)
        results.append((grads, loss.buffers, [tally.values()[name] for name in ("loss", "metric", "last")]))
    assert_close(*results, 1e-6)


@pytest.mark.parametrize("shape", [(4, 2), (4, 2, 3)])
def test_batch_norm_is_refused_until_it_is_frozen(shape):
    model = pf.from_module(nn.Sequential(nn.BatchNorm1d(2), nn.PReLU()).double())
    batch = (pf.random.normal(KEY, shape, dtype=torch.float64), torch.ones(shape))
    with pytest.raises(pf.PurefitError, match=r"BatchNorm.*pf\.freeze"):
        pf.per_example.norms(pf.supervised(model, "mse"))(model.params, model.buffers, batch, KEY)
    model = pf.freeze(model, "0")
    arguments = pf.supervised(model, "mse"), model.params, model.buffers, batch
    assert_close(pf.per_example.gradients(arguments[0])(*arguments[1:], KEY)[0], by_loop(*arguments)[0])


@pytest.mark.parametrize("chunk_size", [None, 1])
def test_a_buffer_may_change_only_for_all_examples_alike(chunk_size):
    def counting(change):
        def loss_fn(params, buffers, batch, key):
            return squared_error(params, {}, batch, key)._replace(buffers={"n": buffers["n"] + change(batch)})

        return pf.per_example.clipped(loss_fn, 1.0, chunk_size=chunk_size)

    arguments = PARAMS, {"n": torch.tensor(1.0)}, examples(3), KEY
    assert counting(lambda batch: 1)(*arguments)[1].buffers == {"n": 2}
    with pytest.raises(pf.PurefitError, match="buffer 'n' depends on the examples"):
        pf.jit(counting(lambda batch: batch[1].mean()), backend="eager")(*arguments)


def flat_loss(params, buffers, x, key):
    return pf.Loss(0 * (params["b"].sum() + params["a"].sum()) * x.sum(), len(x))


def noise_of(wrap, batch, seed=0, around=lambda fn: fn):
    """The update of a step whose gradient is noise alone, times the batch's 8 examples."""
    optimizer = pf.optim.sgd(1.0)
    grad_fn = around(pf.per_example.add_noise(wrap(pf.per_example.clipped(flat_loss, 1.0)), std=3.0))
    state = pf.init_state({"b": torch.zeros(5000), "a": torch.zeros(5000)}, optimizer, seed)
    return 8 * torch.stack(pf.tree.leaves(pf.make_train_step(grad_fn, optimizer)(state, batch)[0].params))


def test_noise_has_its_scale_and_is_drawn_once_an_update():
    noise = noise_of(lambda fn: fn, torch.ones(8))
    assert noise.std() == pytest.approx(3, rel=0.03) and abs(noise.mean()) < 0.1
    draws = torch.cat([noise, noise_of(lambda fn: fn, torch.ones(8), seed=1)])
    assert (torch.corrcoef(draws) - torch.eye(4)).abs().max() < 0.05
    assert_identical(noise_of(pf.accumulate, list(torch.ones(8).split(3))), noise)
    assert_identical(noise_of(lambda fn: fn, list(torch.ones(8).split(3)), around=pf.accumulate), noise)


class Doubled:
    def __init__(self, grad_fn):
        self.grad_fn = grad_fn

    def __getattr__(self, name):
        return getattr(self.grad_fn, name)

    def __call__(self, *arguments):
        return doubled(self.grad_fn, *arguments)


def doubled(grad_fn, *arguments):
    grads, loss = grad_fn(*arguments)
    return pf.tree.map(lambda grad: 2 * grad, grads), pf.Loss(loss.total, loss.weight)


WRAPPERS = {
    "wraps": lambda fn: functools.wraps(fn)(lambda *arguments: doubled(fn, *arguments)),
    "lambda": lambda fn: lambda *arguments: doubled(fn, *arguments),
    "partial": lambda fn: functools.partial(doubled, fn),
    "object": Doubled,
}


@pytest.mark.parametrize(
    "run", [lambda fn: fn, functools.partial(pf.jit, backend="eager")], ids=["eager", "jit"]
)
@pytest.mark.parametrize("wrapper", WRAPPERS.values(), ids=WRAPPERS)
def test_noise_that_a_wrapper_hides_from_accumulate_is_refused_and_the_remedy_works(wrapper, run):
    clipped, add_noise = pf.per_example.clipped(squared_error, 1.0), pf.per_example.add_noise
    with pytest.raises(pf.ConfigError, match=r"several draws.*Put add_noise outside pf.accumulate"):
        run(pf.accumulate(wrapper(add_noise(clipped, 3.0))))(PARAMS, {}, [examples(2)] * 2, KEY)
    whole = pf.tree.map(lambda *parts: torch.cat(parts), examples(2), examples(2))
    found = run(wrapper(add_noise(pf.accumulate(clipped), 3.0)))(PARAMS, {}, [examples(2)] * 2, KEY)[0]
    assert_close(found, doubled(add_noise(clipped, 3.0), PARAMS, {}, whole, KEY)[0])


def test_hidden_noise_is_refused_in_code_that_is_already_compiled_and_in_an_unrolled_loop():
    noisy = pf.per_example.add_noise(pf.gradient(squared_error), 3.0)
    jitted, window = pf.jit(noisy, backend="eager"), [examples(2)] * 2
    expected = jitted(PARAMS, {}, examples(2), KEY)
    with pytest.raises(pf.ConfigError, match="several draws"):
        pf.accumulate(jitted)(PARAMS, {}, window, KEY)
    hidden = pf.accumulate(functools.partial(noisy))
    mapped = torch.func.vmap(lambda key: hidden(PARAMS, {}, window, key)[0])
    with pytest.raises(pf.ConfigError, match="several draws"):
        pf.jit(mapped, backend="eager")(pf.random.split(KEY))
    assert_identical(jitted(PARAMS, {}, examples(2), KEY), expected)


@pytest.mark.parametrize(
    "run", [lambda fn: fn, functools.partial(pf.jit, backend="eager")], ids=["eager", "jit"]
)
def test_a_loss_may_take_a_noisy_step_of_its_own_in_each_micro_batch(run):
    noisy = pf.per_example.add_noise(pf.gradient(squared_error), 0.1)

    def adapted(params, buffers, batch, key):
        grads = noisy(params, buffers, batch, key)[0]
        return squared_error(pf.tree.map(lambda x, grad: x - 0.1 * grad, params, grads), buffers, batch, key)

    grad_fn = pf.gradient(adapted)
    each = [grad_fn(PARAMS, {}, examples(2), key)[0] for key in pf.random.split(KEY)]
    found = run(pf.accumulate(grad_fn))(PARAMS, {}, [examples(2)] * 2, KEY)[0]
    assert_close(found, pf.tree.map(torch.add, *each))


RANKS = """
import functools, pytest, torch, purefit as pf
from tests.helpers import *

def run(wrap, batch, around=lambda fn: fn):
    grad_fn = pf.per_example.add_noise(wrap(pf.per_example.clipped(squared_error, 0.5)), 0.3)
    return around(grad_fn)(mlp_params(), {}, batch, pf.random.key(0))[0]

x, y = examples(7)
share = [pf.data.shard((x[:3], y[:3])), pf.data.shard((x[3:], y[3:]))]
assert pf.distributed.world().size == 2
spread, whole = lambda fn: pf.all_reduce(pf.accumulate(fn)), run(lambda fn: fn, (x, y))
assert_close(run(spread, share), whole)
assert_close(run(lambda fn: fn, share, around=spread), whole)
for hide in (functools.partial, lambda fn: functools.wraps(fn)(lambda *arguments: fn(*arguments))):
    for outer in (lambda fn: fn, functools.partial(pf.jit, backend="eager")):
        with pytest.raises(pf.ConfigError, match="Put add_noise outside pf.all_reduce"):
            run(lambda fn: fn, share[0], around=lambda fn: outer(pf.all_reduce(hide(fn))))
"""


def test_two_ranks_clip_and_add_noise_as_one_process_does(tmp_path):
    (tmp_path / "ranks.py").write_text(RANKS)
    torchrun(tmp_path / "ranks.py")


def noisy_step(wrap=lambda fn: fn, chunk_size=None):
    clipped = pf.per_example.clipped(noisy_error, lambda buffers: buffers["bound"], chunk_size=chunk_size)
    grad_fn = pf.per_example.add_noise(wrap(clipped), lambda buffers: buffers["bound"] / 2)
    return pf.make_train_step(grad_fn, pf.optim.sgd(0.1))


def first_state(bound=1.0):
    unsorted = dict(reversed(PARAMS.items()))  # traced code visits a dict in its own order
    return pf.init_state(unsorted, pf.optim.sgd(0.1), buffers={"bound": bound})


def test_compiled_chunks_share_one_graph_and_a_run_resumes_exactly(tmp_path):
    graphs, step = Graphs(), noisy_step(pf.accumulate, chunk_size=2)
    compiled = pf.jit(step, backend=graphs)
    batches = [[examples(4), examples(6, 1)], [examples(8, 2)], [examples(4, 3)]]
    whole = fold(compiled, first_state(), batches)
    assert_close(whole, fold(step, first_state(), batches))
    assert len(graphs) == 3  # a chunk, the noise and the update
    for steps in (2, 3):
        *_, (resumed, _) = pf.train(compiled, first_state(), batches, steps, tmp_path)
    assert_identical(resumed, whole)


def test_a_sweep_over_the_bound():
    step, batches = noisy_step(chunk_size=3), [examples(4)] * 2
    states = fold(pf.sweep.vmap(step), pf.sweep.stack([first_state(0.1), first_state(2.0)]), batches)
    for index, bound in enumerate([0.1, 2.0]):
        assert_close(pf.sweep.member(states, index), fold(step, first_state(bound), batches))


def test_an_example_that_is_not_finite_skips_the_update():
    x, y = examples(3)
    state, logs = noisy_step()(first_state(), (x, y.index_fill(0, torch.tensor(1), torch.inf)))
    assert logs["nonfinite"]
    assert_identical(state.params, PARAMS)


def norms_of(batch):
    return pf.per_example.norms(squared_error)(PARAMS, {}, batch, KEY)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: pf.per_example.norms(squared_error, chunk_size=0), "chunk_size must be"),
        (lambda: pf.per_example.clipped(squared_error, 0), "max_norm must be a finite number above zero"),
        (lambda: pf.per_example.add_noise(pf.gradient(squared_error), float("nan")), "std must be"),
        (
            lambda: pf.per_example.add_noise(squared_error, 1)(PARAMS, {}, examples(2), KEY),
            "gradient function",
        ),
        (lambda: norms_of((torch.ones(2, 3), torch.ones(3))), r"lengths \[2, 3\]"),
        (lambda: norms_of(examples(0)), "one or more examples"),
        (lambda: norms_of(nn.utils.rnn.pack_sequence([torch.ones(2)])), "PackedSequence"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises((ValueError, TypeError), match=message):
        mistake()


@pytest.mark.parametrize("column", [["a", "b"], [1.0, 2.0], [[1], [2, 3]]])
def test_a_column_that_is_no_tensor_is_refused(column):
    with pytest.raises(pf.errors.DataError, match="each example would get whole"):
        pf.per_example.gradients(squared_error)(PARAMS, {}, {"x": torch.ones(2), "other": column}, KEY)


def test_a_negative_bound_from_the_buffers_never_flips_the_gradient():
    grad_fn = pf.per_example.clipped(lambda w, _, x, key: pf.Loss((w * x).sum(), 1), lambda b: b["bound"])
    assert grad_fn(torch.tensor(1.0), {"bound": torch.tensor(-1.0)}, torch.ones(2), KEY)[0].isnan()
