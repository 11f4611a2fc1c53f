"""One program for batches of any length, whose bits depend on no earlier batch."""

import warnings

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

import purefit as pf
from purefit.compiler import dispatch
from purefit.compiler.cpu import libraries
from tests.helpers import assert_close, assert_identical


@pytest.fixture
def traces(monkeypatch):
    made, make = [], dispatch.make_program
    monkeypatch.setattr(dispatch, "make_program", lambda *a, **k: made.append(make(*a, **k)) or made[-1])
    return made


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.places = nn.Embedding(90, 16), nn.Parameter(torch.randn(64, 16))
        self.norm, self.drop, self.head = nn.LayerNorm(16), nn.Dropout(0.2), nn.Linear(16, 90)

    def forward(self, tokens):
        x = self.drop(self.norm(self.tokens(tokens) + self.places[: tokens.shape[1]]))
        heads = x.unflatten(-1, (2, 8)).transpose(1, 2)
        seen = functional.scaled_dot_product_attention(heads, heads, heads, (tokens > 0)[:, None, None])
        return self.head(functional.gelu(x + seen.transpose(1, 2).flatten(2))).transpose(1, 2)


def text(rows, length):
    tokens = torch.randint(90, (rows, length + 1), generator=torch.Generator().manual_seed(length))
    return tokens[:, :-1], tokens[:, 1:]  # views, as a language model's batches often are


def training(net, loss="cross_entropy"):
    model, optimizer = pf.from_module(net), pf.optim.sgd(0.1)
    step = pf.make_train_step(pf.gradient(pf.supervised(model, loss)), optimizer)
    return step, pf.init_state(model.params, optimizer, 0, model.buffers)


SHAPES = [(2 + length % 5, length) for length in (*range(2, 20), 33, 63)]


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.inductor)])
def test_one_program_serves_all_lengths_in_any_order(backend, traces, monkeypatch):
    kernels, build = {}, libraries.kernels
    monkeypatch.setattr(libraries, "kernels", lambda regions: kernels.update(own := build(regions)) or own)
    step, state = training(Tagger())
    forwards, backwards = pf.jit(step, backend=backend), pf.jit(step, backend=backend)
    found = [forwards(state, text(*shape)) for shape in SHAPES]
    assert len(traces) == 1 and all(kernels.values()) and bool(kernels) == (backend == "inductor")
    assert_close(found, [step(state, text(*shape)) for shape in SHAPES], 1e-5)
    assert_identical(found[::-1], [backwards(state, text(*shape)) for shape in SHAPES[::-1]])

    stacked = pf.tree.stack([text(3, 7)] * 3)
    assert_identical(
        pf.scan(forwards, state, stacked)[0], [*pf.train(forwards, state, [text(3, 7)] * 3)][-1][0]
    )
    with pytest.raises(RuntimeError, match="must match"):  # past the table of places, as without jit
        forwards(state, text(2, 65))


@pytest.mark.inductor
def test_code_that_holds_for_most_lengths_gives_way_to_aten_for_the_others(monkeypatch):
    def fn(x):
        shifted = functional.pad(x, (0, 1))[:, 1:]
        return (shifted * torch.ones(99, 99).tril()[: x.shape[0], : x.shape[1]]).sum(1), x[:, 1:].exp().sum(1)

    kernels, build = {}, libraries.kernels
    monkeypatch.setattr(libraries, "kernels", lambda regions: kernels.update(own := build(regions)) or own)
    jitted = pf.jit(fn, dynamic=True)
    for shape in [(5, 9), (3, 2), (99, 99), (2, 98)]:
        assert_close(jitted(x := torch.randn(shape)), fn(x), 1e-5)
    assert all(kernels.values()) and any(kernel.holds for kernel in kernels.values())


def test_a_branch_on_a_length_gets_a_program_for_each_way(traces):
    def fn(x):
        return x.sum(1) / x.shape[1] if x.shape[1] > 5 else x.flip(1)[:, 0] * torch.tensor(x.shape[0])

    jitted = pf.jit(fn, dynamic=True, backend="aot_eager")

    @given(st.integers(2, 9), st.integers(2, 12))
    def check(rows, length):
        assert_identical(jitted(x := torch.randn(rows, length)), fn(x))

    check()
    assert len(traces) == 2


@pytest.mark.parametrize("shape", [(1, 1), (1, 4), (4, 1), (0, 3), (4, 4), (3, 5)])
def test_lengths_of_one_broadcast_and_equal_ones_may_part(shape):
    jitted = pf.jit(lambda x, y: (x + y.sum(1, keepdim=True)).squeeze(), dynamic=True, backend="aot_eager")
    for x, y in [((4, 4), (4, 4)), (shape, (shape[0], 7)), ((4, 6), (1, 6))]:
        x, y = torch.randn(x), torch.randn(y)
        assert_identical(jitted(x, y), (x + y.sum(1, keepdim=True)).squeeze())


def test_code_that_asks_whether_a_length_is_an_int_is_told_yes():
    def fn(tokens):
        return tokens * (2 if isinstance(tokens.shape[1], int) else 3)

    assert pf.jit(fn, backend="aot_eager")(torch.ones(2, 3).long()).eq(2).all()


def test_a_gradient_passes_through_at_any_length():
    jitted = pf.jit(lambda x: x.sin().cumsum(0), dynamic=True, backend="aot_eager")
    for length in (3, 8):
        x = torch.randn(length, requires_grad=True)
        assert_close(
            *(torch.autograd.grad(y.square().sum(), x) for y in (jitted(x), x.sin().cumsum(0))), 1e-6
        )


def test_fixed_shapes_get_a_program_each_and_the_ninth_is_pointed_out(traces):
    jitted = pf.jit(lambda x: x + 1, backend="eager")
    with pytest.warns(UserWarning, match="dynamic=True") as told:
        assert all(jitted(torch.zeros(size)).sum() == size for size in range(2, 20))
    assert (len(told), len(traces)) == (1, 18)
    strict = pf.jit(lambda x: x + 1, dynamic=False, backend="eager")
    with pytest.raises(pf.RecompileError, match="fixed shapes"):
        for size in range(2, 20):
            strict(torch.zeros(size))


def test_a_loop_over_the_length_ends_in_eager_code(traces):
    jitted = pf.jit(lambda x: sum(x[i] for i in range(len(x))), dynamic=True, backend="eager")
    with pytest.warns(pf.EagerWarning, match="depends on the lengths"):
        assert all(jitted(torch.ones(size)) == size for size in range(2, 40))
    assert len(traces) == 9


def test_an_lstm_takes_no_symbols_and_is_compiled_for_its_shape(traces):
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.tokens, self.lstm = nn.Embedding(90, 4), nn.LSTM(4, 90)

        def forward(self, tokens):
            return self.lstm(self.tokens(tokens))[0].transpose(1, 2)

    step, state = training(Recurrent())
    assert_close(pf.jit(step, backend="aot_eager")(state, text(3, 4)), step(state, text(3, 4)), 1e-5)
    assert [program.symbols for program in traces] == [{}]
    with pytest.warns(pf.EagerWarning, match="for all lengths"):
        pf.jit(step, dynamic=True, backend="aot_eager")(state, text(3, 4))


@pytest.mark.parametrize("kind", ["Bert", "Llama"])
def test_transformers_with_a_padding_mask(kind, traces):
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2, "num_hidden_layers": 1}
    config = getattr(transformers, f"{kind}Config")(vocab_size=90, use_cache=False, **sizes)
    net = getattr(transformers, f"{kind}ForTokenClassification")(config)
    step, state = training(
        net, lambda output, y: functional.cross_entropy(output.logits.transpose(1, 2), y % 2)
    )
    jitted = pf.jit(step, backend="aot_eager")
    for rows, length in SHAPES[3::4]:
        tokens, labels = text(rows, length)
        batch = {"input_ids": tokens, "attention_mask": (tokens > 20).long()}, labels
        assert_close(jitted(state, batch), step(state, batch), 1e-5)
    assert len(traces) == 1


def test_graphs_of_any_size(traces):
    def loss_fn(params, buffers, batch, key):
        nodes, edges = batch
        summed = torch.zeros_like(nodes).index_add(0, edges[1], nodes[edges[0]] @ params)
        return pf.Loss(summed.square().sum(), nodes.shape[0])

    grad_fn, weight = pf.gradient(loss_fn), torch.randn(3, 3)
    jitted = pf.jit(grad_fn, backend="aot_eager")
    with warnings.catch_warnings(action="error"):
        for count in range(4, 16):
            batch = torch.randn(count, 3), torch.randint(count, (2, 3 * count))
            arguments = weight, {}, batch, pf.random.key(0)
            assert_close(jitted(*arguments), grad_fn(*arguments), 1e-5)
    assert len(traces) == 1
