"""Compiled means the same as eager, for code that other compilers refuse or get wrong."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import purefit as pf
from tests.helpers import Graphs, assert_close, assert_identical
from tests.module.common import KEY, Net, build, normal, ordinary_loop, training, values

BACKENDS = pytest.mark.parametrize("backend", ["eager", pytest.param("inductor", marks=pytest.mark.inductor)])
X, Y, SEQUENCES = normal(6, 3), normal(6, 3, seed=1), normal(6, 5, 4)


class Round(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.round()

    @staticmethod
    def backward(context, grad):
        return grad


@pytest.mark.parametrize(
    "compiled",
    [
        lambda fn: pf.jit(fn, backend="eager"),
        lambda fn: torch.compile(fn, fullgraph=True, backend="aot_eager"),
        pytest.param(pf.jit, marks=pytest.mark.inductor),
    ],
)
def test_a_straight_through_function_on_a_parameter_passes_its_gradient(compiled):
    grad_fn = pf.gradient(lambda params, buffers, x, key: pf.Loss((x @ Round.apply(params["w"])).sum(), 1))
    assert_close(compiled(grad_fn)({"w": normal(3)}, {}, X, KEY)[0], {"w": X.sum(0)})


def forces(self, x):
    x = x.detach().requires_grad_()
    return torch.autograd.grad(self.energy(x).sum(), x, create_graph=True)[0]


def in_place(self, x):
    y = self.layer(x)
    y[:, 0] = y[:, 1] * 2
    y.t()[2].mul_(3).add_(x[:, 0])
    return y.relu_()


def rotating(self, x):
    pairs = torch.view_as_complex(self.layer(x).view(6, 3, 2))
    return torch.view_as_real(pairs * pairs.exp()).sum(-1)


def causal(self, x):
    return self.body(x, mask=self.mask)[:, -1, :3]


def encoder():
    layer = nn.TransformerEncoderLayer(4, 2, 8, 0.0, batch_first=True)
    net = Net(causal, body=nn.TransformerEncoder(layer, 1))
    net.register_buffer("mask", nn.Transformer.generate_square_subsequent_mask(5))
    return net


MODELS = {
    "pooling": (
        lambda: nn.Sequential(
            nn.Conv2d(2, 3, 1), nn.AvgPool2d(2, ceil_mode=True), nn.Flatten(), nn.Linear(48, 3)
        ),
        normal(6, 2, 7, 7),
    ),
    "forces": (
        lambda: Net(forces, energy=nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 1, False))),
        X,
    ),
    "in_place": (lambda: Net(in_place, layer=nn.Linear(3, 3)), X),
    "complex": (lambda: Net(rotating, layer=nn.Linear(3, 6)), X / 4),
    "causal": (encoder, SEQUENCES),
    "gru": (
        lambda: Net(lambda self, x: self.cell(x)[0][:, -1], cell=nn.GRU(4, 3, batch_first=True)),
        SEQUENCES[:, :2],
    ),
}


@BACKENDS
@pytest.mark.parametrize("name", MODELS)
def test_a_model_compiles_whole_and_trains_as_in_an_ordinary_loop(name, backend):
    make, x = MODELS[name]
    step, state = training(net := build(make))
    jitted = pf.jit(step, backend=backend)
    assert_close(
        values(net, jitted(jitted(state, (x, Y))[0], (x, Y))[0]), ordinary_loop(net, [(x, Y)] * 2), 1e-9
    )


@BACKENDS
def test_an_lstm_with_dropout_inside_a_checkpoint_has_the_eager_masks(backend):
    def forward(self, x):
        return checkpoint(lambda x: self.cell(x)[0][:, -1], x, use_reentrant=False)

    net = build(lambda: Net(forward, cell=nn.LSTM(4, 3, 2, batch_first=True, dropout=0.5))).float()
    (step, state), batch = training(net), (SEQUENCES.float(), Y.float())
    jitted = pf.jit(step, backend=backend)
    for _ in range(2):
        assert_close(jitted(state, batch), expected := step(state, batch), 1e-5)
        state = expected[0]


def test_a_mask_that_stops_being_causal_is_noticed():
    step, state = training(build(encoder))
    jitted = pf.jit(step, backend=(graphs := Graphs()))
    for mask in [state.buffers["mask"], torch.zeros(5, 5).double()] * 2:
        state = state.replace(buffers={"mask": mask})
        assert_close(jitted(state, (SEQUENCES, Y)), step(state, (SEQUENCES, Y)))
    assert len(graphs) == 2


def test_gpt2_with_its_own_loss_and_a_padding_mask_is_one_program():
    library = pytest.importorskip("transformers")
    config = library.GPT2Config(vocab_size=7, n_embd=4, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    model, tokens = (
        pf.from_module(build(lambda: library.GPT2LMHeadModel(config))),
        torch.tensor([[1, 5, 2], [3, 3, 6]]),
    )

    def loss_fn(params, buffers, tokens, key):
        inputs = {"input_ids": tokens, "attention_mask": tokens != 6, "labels": tokens}
        return pf.Loss.mean(model.apply(params, buffers, key, train=True, **inputs)[0].loss, 1)

    jitted = pf.jit(pf.gradient(loss_fn), backend="eager")
    for batch in (tokens, tokens.clamp(max=5)):
        arguments = model.params, model.buffers, batch, KEY
        assert_close(jitted(*arguments), pf.gradient(loss_fn)(*arguments), 1e-6)


@pytest.mark.parametrize("run", [lambda fn: fn, lambda fn: pf.jit(fn, backend="eager")], ids=["eager", "jit"])
def test_torch_cond_gives_the_gradient_of_the_branch_that_it_takes(run):
    def loss_fn(w, buffers, x, key):
        return pf.Loss(torch.cond(x.sum() > 0, lambda x: (w * x).sum(), lambda x: (w**2 * x).sum(), (x,)), 1)

    grad_fn, w = run(pf.gradient(loss_fn)), torch.tensor([2.0, 3.0])
    for sign, expected in [(1, [1, 1]), (-1, [-4, -6]), (1, [1, 1])]:
        assert grad_fn(w, {}, sign * torch.ones(2), KEY)[0].tolist() == expected


def test_draws_from_torchs_generator_outside_a_module_go_on_as_in_eager_code():
    def noisy(x):
        return x + torch.randn_like(x) * torch.randint(5, ())

    results = []
    for fn in (noisy, pf.jit(noisy, backend="eager")):
        torch.manual_seed(3)
        results.append([fn(X), fn(X), torch.rand(())])
    assert_identical(*results)


@BACKENDS
def test_a_gradient_passes_through_several_jitted_calls_and_into_a_closure(backend):
    w = normal(3, 3).requires_grad_()

    def layer(x):
        return (x @ w).tanh(), x.sum().detach()

    def grads(fn):
        x = X.clone().requires_grad_()
        return torch.autograd.grad(fn(fn(x)[0])[0].square().sum(), (x, w))

    assert_close(grads(pf.jit(layer, backend=backend)), grads(layer), 1e-10)


@pytest.mark.inductor
@pytest.mark.parametrize("classes", [3, 100])
@pytest.mark.parametrize("label", [-1, 100])
def test_a_label_out_of_range_raises_torchs_error_and_leaves_the_state(classes, label):
    step, state = training(build(lambda: nn.Linear(3, classes)), "cross_entropy")
    jitted, labels = pf.jit(step, donate=True), torch.zeros(6).long()
    state, _ = jitted(state, (X, labels))
    before = pf.tree.copy(state)
    with pytest.raises(IndexError, match="out of bounds"):
        jitted(state, (X, labels + label))
    assert_identical(state, before)


EDITS = [
    lambda x, y: x.t(),
    lambda x, y: x[:, 1:3].mul_(2),
    lambda x, y: x.add_(y.sum()),
    lambda x, y: x.clone(),
    lambda x, y: x.reshape(-1)[::2].zero_().sum() + x,
    lambda x, y: x.data.sub_(1),
    lambda x, y: x.unsqueeze_(0).squeeze_(0),
    lambda x, y: x[:1].copy_(y.mean()),
    lambda x, y: x.diagonal().fill_(7)[None],
    lambda x, y: x.flip(0).split(2, 1)[-1],
    lambda x, y: x.index_fill_(0, torch.tensor([0]), 2.0),
    lambda x, y: torch.mul(x.clone(), 3, out=x),
    lambda x, y: functional.relu(x, inplace=True).expand(2, *x.shape).sum(0),
]


@settings(max_examples=60)
@given(
    st.lists(st.tuples(st.sampled_from(range(len(EDITS))), st.integers(0, 9), st.integers(0, 9)), max_size=7)
)
def test_any_chain_of_views_and_writes_gives_the_eager_values(edits):
    def fn(x):
        made = [x.clone()]
        for edit, first, second in edits:
            made.append(EDITS[edit](made[first % len(made)], made[second % len(made)]))
        return made

    for by_layer in (False, True):
        assert_close(pf.jit(fn, by_layer=by_layer, backend="eager")(normal(4, 4)), fn(normal(4, 4)))


def test_plain_torch_compile_takes_batches_of_changing_sizes():
    step, state = training(build(lambda: nn.Sequential(nn.Linear(3, 3), nn.Dropout())))
    compiled = torch.compile(step, fullgraph=True, backend="aot_eager")
    for rows in (6, 4, 5):
        assert_close(compiled(state, (X[:rows], Y[:rows])), step(state, (X[:rows], Y[:rows])))


def test_plain_torch_compile_takes_tensors_from_a_closure_and_sees_them_change():
    loss = nn.CrossEntropyLoss(torch.tensor([1.0, 2.0, 3.0]).double())
    step, state = training(build(lambda: nn.Linear(3, 3)), lambda output, target: loss(output, target))
    compiled, batch = torch.compile(step, fullgraph=True, backend="aot_eager"), (X, Y.argmax(1))
    for loss.weight[0] in (1.0, 9.0):
        assert_close(compiled(state, batch), step(state, batch))


@BACKENDS
def test_a_write_to_an_argument_takes_place_also_where_two_share_their_memory(backend):
    def shift(x, y):
        x += 1
        return y * 2

    jitted, ours, theirs = pf.jit(shift, backend=backend), X.clone(), X.clone()
    assert_identical((jitted(ours[:, :2], Y), ours), (shift(theirs[:, :2], Y), theirs))
    with pytest.warns(pf.EagerWarning, match="share their memory"):
        assert_identical((jitted(ours[:, :2], ours), ours), (shift(theirs[:, :2], theirs), theirs))


def test_a_second_derivative_through_a_jitted_call_is_refused():
    x = X.clone().requires_grad_()
    with pytest.raises(pf.TransformError, match="differentiated again"):
        torch.autograd.grad(pf.jit(torch.sin, backend="eager")(x).sum(), x, create_graph=True)


@pytest.mark.parametrize("label", [-1, 3])
def test_one_hot_refuses_a_label_out_of_range(label):
    jitted = pf.jit(lambda labels: functional.one_hot(labels, 3), backend="eager")
    assert_identical(jitted(torch.tensor([2])), torch.tensor([[0, 0, 1]]))
    with pytest.raises(RuntimeError, match="Class values"):
        jitted(torch.tensor([label]))


@BACKENDS
def test_norms_with_fp32_weights_get_their_gradients_in_bf16(backend):
    def layers():
        first = nn.Conv2d(3, 4, 3), nn.GroupNorm(2, 4), nn.Tanh()  # a BatchNorm would undo a plain shift
        return *first, nn.Conv2d(4, 4, 1, bias=False), nn.BatchNorm2d(4)

    model = pf.from_module(build(lambda: nn.Sequential(*layers())).float())
    call = model.params, model.buffers, (normal(2, 3, 6, 6).float(), normal(2, 4, 4, 4).float()), KEY
    exact = pf.gradient(pf.supervised(model, "mse"))(*call)[0]
    found = pf.jit(pf.gradient(pf.supervised(model, "mse", precision="bf16")), backend=backend)(*call)[0]
    assert all((found[name] - exact[name]).norm() < 0.05 * exact[name].norm() for name in exact)


@pytest.mark.inductor
def test_a_whole_program_writes_through_a_view_and_leaves_torchs_checks_on():
    def hollow(x):
        y = x[:3].sin()
        y.diagonal().zero_()
        return y

    torch.distributions.Distribution.set_default_validate_args(True)
    assert_close(pf.jit(hollow, by_layer=False)(X), hollow(X))
    with pytest.raises(ValueError, match="scale"):
        torch.distributions.Normal(0.0, -1.0)
