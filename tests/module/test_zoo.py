import re

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrizations, rnn

import purefit as pf
from tests.helpers import Graphs, assert_close, fold
from tests.module.common import Net, build, eager_warnings, normal, ordinary_loop, training, untouched, values

ROWS, SEQUENCES = normal(4, 3), normal(4, 5, 4)
TOKENS = torch.tensor([[1, 5, 2], [3, 3, 6], [4, 2, 1], [6, 5, 4]])
PADDING = torch.arange(5) >= torch.tensor([[2], [5], [1], [3]])


def mlp():
    return nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 3))


def cnn(dropout=0.0):
    block = nn.Sequential(
        nn.Conv2d(3, 3, 3, padding=1), nn.BatchNorm2d(3), nn.ReLU(True), nn.Dropout(dropout)
    )
    return Net(lambda self, x: (x + self.block(x)).mean((2, 3)), block=block)


def transformer(dropout=0.0):
    def forward(self, source, target):
        mask = nn.Transformer.generate_square_subsequent_mask(5, dtype=target.dtype)
        return self.body(source, target, tgt_mask=mask, tgt_is_causal=True)[:, -1, :3]

    return Net(forward, body=nn.Transformer(4, 2, 1, 1, 8, dropout, batch_first=True))


def padded(dropout=0.0):
    def forward(self, x, padding):
        return self.body(x, src_key_padding_mask=padding)[:, 0, :3]

    return Net(
        forward, body=nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, dropout, batch_first=True), 1)
    )


def recurrent(kind):
    return Net(lambda self, x: self.cell(x)[0][:, -1], cell=kind(4, 3, 2, batch_first=True))


def packed():
    return Net(lambda self, x: self.cell(x)[1][0][-1], cell=nn.LSTM(4, 3))


def buffered():
    def forward(self, x):
        self.calls += 1
        self.mean = 0.5 * self.mean + x.mean(0)
        self.scratch.mul_(0.5)
        return self.layer(x - self.mean) * self.scratch * self.calls

    net = Net(forward, layer=nn.Linear(3, 3))
    net.register_buffer("calls", torch.tensor(0))
    net.register_buffer("mean", torch.zeros(3))
    net.register_buffer("scratch", torch.ones(3), persistent=False)
    return net


def noting():
    def forward(self, x):
        self.last = self.cache = self.layer(x)
        self.register_buffer("late", x * 2, persistent=False)
        return self.last + self.cache + self.late

    net = Net(forward, layer=nn.Linear(3, 3))
    net.register_buffer("cache", None, persistent=False)
    return net


def tied():
    net = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3))
    net[2].weight = net[0].weight
    return net


def two_names():
    block = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3))
    return nn.Sequential(block, nn.Tanh(), block)


def partly_fixed():
    net = mlp()
    net[0].requires_grad_(False)
    net.unused = nn.Parameter(torch.ones(2))
    return net


def keywords():
    return Net(lambda self, x, *, shift: self.layer(x) + shift, layer=nn.Linear(3, 3))


def normed(norm):
    return nn.Sequential(norm(nn.Linear(3, 3)))


def hooked_weight_norm():
    with pytest.warns(FutureWarning):
        net = normed(nn.utils.weight_norm)
    net[0].weight = net[0].weight.detach()  # or the ordinary loop could not copy it
    return net


def from_transformers(name):
    library = pytest.importorskip("transformers")
    sizes = {"vocab_size": 7, "hidden_size": 4, "num_hidden_layers": 1, "num_attention_heads": 2}
    if name == "gpt2":
        config = library.GPT2Config(**sizes, n_positions=4, bos_token_id=0, eos_token_id=0)
        body = library.GPT2LMHeadModel(config)
    elif name == "bert":
        body = library.BertForMaskedLM(library.BertConfig(**sizes, intermediate_size=8))
    else:
        config = library.T5Config(vocab_size=7, d_model=4, d_kv=2, d_ff=8, num_layers=1, num_heads=2)
        body = library.T5ForConditionalGeneration(config)
    return body


# The module, its inputs, and a word of the warning if it cannot be one graph.
ZOO = {
    "mlp": (mlp, ROWS, None),
    "cnn": (cnn, normal(4, 3, 4, 4), None),
    "transformer": (transformer, (SEQUENCES, SEQUENCES.flip(0)), None),
    "padded": (padded, (SEQUENCES, PADDING), None),
    "lstm": (lambda: recurrent(nn.LSTM), SEQUENCES, None),
    "gru": (lambda: recurrent(nn.GRU), SEQUENCES, None),
    "packed": (packed, rnn.pack_padded_sequence(SEQUENCES, [2, 5, 1, 3], True, False), "value of a tensor"),
    "buffered": (buffered, ROWS, None),
    "noting": (noting, ROWS, None),
    "tied": (tied, ROWS, None),
    "two_names": (two_names, ROWS, None),
    "partly_fixed": (partly_fixed, ROWS, None),
    "keywords": (keywords, {"shift": ROWS.cos(), "x": ROWS}, None),
    "sparse": (lambda: nn.Embedding(7, 3, sparse=True), TOKENS[:, 1], "[Ss]parse"),
    "weight_norm": (lambda: normed(parametrizations.weight_norm), ROWS, None),
    "spectral_norm": (lambda: normed(parametrizations.spectral_norm), ROWS, None),
    "hooked_weight_norm": (hooked_weight_norm, ROWS, None),
    "hooked_spectral_norm": (lambda: normed(nn.utils.spectral_norm), ROWS, None),
}


@pytest.mark.parametrize("name", ZOO)
def test_a_module_trains_as_in_an_ordinary_loop(name):
    make, inputs, obstacle = ZOO[name]
    net, batches = build(make).eval(), [(inputs, normal(4, 3, seed=seed)) for seed in (1, 2, 3)]
    expected = ordinary_loop(net, batches)
    step, state = training(net)
    with untouched(net, state):
        assert_close(values(net, fold(step, state, batches)), expected, 1e-10)
    with untouched(net, state), eager_warnings() as told:
        jitted = pf.jit(step, backend=(graphs := Graphs()))
        assert_close(values(net, fold(jitted, state, batches)), expected, 1e-10)
    if obstacle is None:
        assert (told, len(graphs)) == ([], 1)
    else:
        [message] = told
        assert re.search(obstacle, message), message


def test_a_transformer_with_dropout_is_one_graph_with_the_eager_masks():
    step, state = training(build(lambda: transformer(0.25)))
    batch = (SEQUENCES, SEQUENCES), ROWS
    assert_close(pf.jit(step, backend="eager")(state, batch), step(state, batch), 1e-10)


@pytest.mark.parametrize("train", [False, True])
def test_attention_with_a_padding_mask_is_one_graph_and_checks_its_shape(train):
    model = pf.from_module(build(lambda: padded(0.25)))

    def call(params, key, padding):
        with torch.no_grad():  # as in evaluation, where torch has a fast path
            return model.apply(params, {}, key, SEQUENCES, padding, train=train)[0]

    jitted, arguments = pf.jit(call, backend=(graphs := Graphs())), (model.params, pf.random.key(0))
    assert_close(jitted(*arguments, PADDING), call(*arguments, PADDING), 1e-10)
    assert len(graphs) == 1
    with pytest.raises((AssertionError, RuntimeError), match=r"[Mm]ask"):
        jitted(*arguments, PADDING[:, :4])
    assert torch.is_grad_enabled()


@pytest.mark.parametrize("name", ["gpt2", "bert", "t5"])
def test_a_transformers_model_trains_as_in_an_ordinary_loop_and_is_one_graph(name):
    def loss(output, target):
        return functional.cross_entropy(output.logits.flatten(0, 1), target.flatten())

    inputs = {"input_ids": TOKENS, "attention_mask": (TOKENS != 6).long()}
    batches = [(inputs | ({"decoder_input_ids": TOKENS} if name == "t5" else {}), TOKENS.flip(0))] * 2
    net = build(lambda: from_transformers(name))
    step, state = training(net, loss)
    configs = [layer.config for layer in net.modules() if hasattr(layer, "config")]
    names = [set(vars(config)) for config in configs]
    with untouched(net, state):
        jitted = pf.jit(step, backend="eager")
        assert_close(fold(jitted, state, batches), fold(step, state, batches), 1e-6)  # T5 uses float32 inside
    assert [set(vars(config)) for config in configs] == names

    net.train = lambda mode=True: net  # no dropout, whose masks are not torch's
    nn.Module.train(net, False)
    step, state = training(net, loss)
    trained = values(net, fold(step, state, batches))
    del net.train
    assert_close(trained, ordinary_loop(net, batches, loss, train=False), 1e-10)
    net.load_state_dict(trained)


def test_several_outputs():
    def loss(output, target):
        return functional.mse_loss(output[0], target) + output[1]["size"].mean()

    net = build(lambda: Net(lambda self, x: (self.a(x), {"size": self.b(x) ** 2}), a=mlp(), b=mlp()))
    step, state = training(net, loss)
    state, _ = pf.jit(step, backend="eager")(state, (ROWS, ROWS))
    assert_close(values(net, state), ordinary_loop(net, [(ROWS, ROWS)], loss))


def test_a_lambda_that_closes_over_the_module_sees_the_given_weights():
    net = build(lambda: Net(lambda self, x: self.project(x), layer=nn.Linear(3, 3)))
    net.project = lambda x: net.layer(x)
    step, state = training(net)
    expected = ordinary_loop(nn.Sequential(net.layer), [(ROWS, ROWS)] * 2)
    for run in step, pf.jit(step, backend="eager"):
        assert_close(fold(run, state, [(ROWS, ROWS)] * 2).params["layer.weight"], expected["0.weight"])


@pytest.mark.parametrize("wrap", [lambda net: torch.compile(net, backend="eager"), nn.DataParallel])
def test_a_wrapper_is_taken_off_and_its_names_are_kept(wrap):
    net = build(mlp)
    wrapped = wrap(net)
    step, state = training(wrapped)
    assert state.params.keys() == dict(net.named_parameters()).keys()
    expected = ordinary_loop(net, [(ROWS, ROWS)])
    wrapped.load_state_dict(values(wrapped, step(state, (ROWS, ROWS))[0]))
    assert_close(dict(net.state_dict()), expected)


def test_a_compiled_submodule_trains():
    net = build(lambda: nn.Sequential(mlp()))
    expected = list(ordinary_loop(net, [(ROWS, ROWS)] * 2).values())
    net[0] = torch.compile(net[0], backend="eager")
    step, state = training(net)
    with untouched(net):
        trained = fold(pf.jit(step, backend="eager"), state, [(ROWS, ROWS)] * 2)
    assert_close(list(values(net, trained).values()), expected)


def test_a_module_that_writes_to_its_weights_leaves_the_state_alone():
    net = build(lambda: nn.Embedding(7, 3, max_norm=0.1))
    step, state = training(net)
    with untouched(net, state):
        _, logs = step(state, (TOKENS[:, 0], ROWS))
    assert_close(logs["loss"], functional.mse_loss(net(TOKENS[:, 0]), ROWS).detach())


def test_a_layer_that_works_in_place_leaves_the_batch_alone():
    net, batch = build(lambda: nn.Sequential(nn.ReLU(inplace=True), mlp())), (normal(4, 3), ROWS)
    step, state = training(net)
    with untouched(net, batch):
        step(state, batch)


def test_evaluation_uses_the_running_statistics_and_no_dropout():
    net, x = build(lambda: cnn(0.5)), normal(4, 3, 4, 4)
    model = pf.from_module(net)

    def evaluate(params, buffers):
        return model.apply(params, buffers, pf.random.key(0), x, train=False)

    with untouched(net):
        results = [run(model.params, model.buffers) for run in (evaluate, pf.jit(evaluate, backend="eager"))]
    assert_close(results, [(net.eval()(x).detach(), model.buffers)] * 2)


def test_one_graph_calls_a_module_in_both_modes_with_different_weights():
    net, x = build(lambda: cnn(0.5)), normal(4, 3, 4, 4)
    model = pf.from_module(net)

    def both(params, buffers, key):
        teacher = model.apply(pf.tree.map(torch.neg, params), buffers, key, x, train=False)
        return teacher, model.apply(params, buffers, key, x, train=True)

    arguments = model.params, model.buffers, pf.random.key(0)
    with untouched(net):
        assert_close(torch.compile(both, fullgraph=True, backend="eager")(*arguments), both(*arguments))


@pytest.mark.parametrize("jit", [lambda step: step, lambda step: pf.jit(step, backend="eager")])
def test_a_mistake_raises_its_own_error_and_changes_nothing(jit):
    net = build(buffered).eval()
    net.layer = nn.Linear(4, 3).double()
    step, state = training(net)
    with untouched(net, state), pytest.raises(RuntimeError, match=r"^mat1 and mat2 shapes") as raised:
        jit(step)(state, (ROWS, ROWS))
    assert raised.value.__context__ is None


def test_bf16_computes_in_bf16_and_keeps_the_state_in_fp32():
    net, batch = build(cnn).float(), (normal(4, 3, 4, 4), ROWS)
    exact, _ = training(net)
    step, state = training(net, precision="bf16")
    for run in step, pf.jit(step, backend="aot_eager"):
        (new, logs), (expected, exact_logs) = run(state, batch), exact(state, batch)
        assert_close(new, expected, 0.02)
        assert logs["loss"] != exact_logs["loss"]


def test_a_vmapped_step_equals_each_seed_alone():
    net, batch = build(lambda: cnn(0.5)), (normal(4, 3, 4, 4), ROWS)
    step, _ = training(net)
    states = [training(net, seed=seed)[1] for seed in range(3)]
    together = torch.func.vmap(step, (0, None))
    expected = pf.tree.stack([step(state, batch) for state in states])
    for run in together, pf.jit(together, backend="eager"):
        with untouched(net):
            assert_close(run(pf.tree.stack(states), batch), expected)


def test_donation_with_buffers_and_frozen_weights():
    net = build(lambda: nn.Sequential(two_names(), nn.BatchNorm1d(3), partly_fixed()))
    step, state = training(pf.freeze(pf.from_module(net), "1"))
    batches = [(ROWS, ROWS)] * 3
    with untouched(net, state):
        donated = fold(pf.jit(step, donate=True, backend="aot_eager"), state, batches)
    assert_close(donated, fold(step, state, batches))


@pytest.mark.inductor
def test_inductor_gives_the_eager_result_with_batch_norm_and_dropout():
    step, state = training(build(lambda: nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Dropout())))
    batches = [(ROWS, ROWS)] * 3
    assert_close(fold(pf.jit(step), state, batches), fold(step, state, batches), 1e-10)


@pytest.mark.parametrize(("net", "message"), [(nn.LazyLinear(2), "weight has no shape"), (len, "nn.Module")])
def test_what_cannot_be_a_model_is_named(net, message):
    with pytest.raises((TypeError, ValueError), match=message):
        pf.from_module(net)
