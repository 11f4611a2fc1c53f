"""What researchers write in an ordinary loop trains the same here, eager and compiled, or is refused."""

import collections
import types

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrizations, prune

import purefit as pf
from tests.helpers import assert_close, assert_identical, fold
from tests.module.common import KEY, Net, build, normal, training, untouched, values

BATCHES = [(normal(6, 3, seed=seed), normal(6, 3, seed=10 + seed)) for seed in range(4)]
X, Y = BATCHES[0]
MASK = (normal(3, 3) > 0).double()
WAYS = pytest.mark.parametrize(
    "way", [lambda x: x, lambda x: pf.jit(x, backend="eager")], ids=["eager", "jit"]
)


def with_layer(forward, buffers=(), **members):
    def make():
        net = Net(forward, layer=nn.Linear(3, 3), **{name: one() for name, one in members.items()})
        for name, value in dict(buffers).items():
            net.register_buffer(name, None if value is None else value.clone())
        return net

    return make


def mlp(*middle):
    return nn.Sequential(nn.Linear(3, 3), *(middle or [nn.Tanh()]), nn.Linear(3, 3))


def changed(change, make=mlp):
    def made():
        change(net := make().double())
        return net

    return made


def by_a_loop(make, criterion=functional.mse_loss, batches=BATCHES):
    net = build(make)
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    for x, y in batches:
        optimizer.zero_grad()
        criterion(net(x), y).backward()
        optimizer.step()
    return dict(net.state_dict())


def moving_codebook(self, x):
    hidden = self.layer(x)
    output = hidden + hidden @ self.codebook * 1
    self.codebook.data.mul_(0.9).add_(0.1 * hidden.detach()[:3])
    return output


def assigned_codebook(self, x):
    self.codebook.data = 0.9 * self.codebook.data + 0.1 * x[:3]
    return self.layer(x) @ self.codebook


def clamped(self, x):
    with torch.no_grad():
        self.layer.weight.clamp_(-0.3, 0.3)
    return self.layer(x)


def one_row(self, x):
    self.layer.weight[0].data.mul_(0.5)
    return self.layer(x)


def clipping_activations(self, x):
    hidden = self.layer(x)
    if hidden.requires_grad:
        hidden.register_hook(lambda grad: grad.clamp(-0.02, 0.02))
    return hidden


class AddsLoss(torch.autograd.Function):
    """How mixtures of experts bring in their balancing loss."""

    @staticmethod
    def forward(x, loss):
        return x.clone()

    @staticmethod
    def setup_context(context, inputs, output):
        pass

    @staticmethod
    def backward(context, grad):
        return grad, grad.new_ones(())


def experts(self, x):
    shares = self.layer(x).softmax(-1)
    return AddsLoss.apply(shares[:, :1] * self.one(x) + shares[:, 1:2] * x, shares.mean(0).square().sum())


def cached(self, x):
    if self.table is None or len(self.table) < len(x):
        self.table = torch.arange(len(x), dtype=x.dtype, device=x.device).sin()[:, None] + x.new_ones(1)
    return self.layer(x + self.table[: len(x)])


def noting(self, x):
    self.rows, self.hidden = len(x), self.layer(x)
    self.spread = torch.distributions.Normal(self.hidden, 1.0, validate_args=False)
    return self.hidden.view(self.rows, -1) + self.spread.mean


def observed():
    quantization = pytest.importorskip("torch.ao.quantization")
    return mlp(quantization.MovingAverageMinMaxObserver())


def trained_codebook():
    return nn.Parameter(torch.eye(3))


def frozen_codebook():
    return nn.Parameter(torch.eye(3), requires_grad=False)


def clip_input_gradient(layer, inputs, outputs):
    return (inputs[0].clamp(-0.01, 0.01),)


SAME = {
    "a masked gradient": changed(lambda net: net[0].weight.register_hook(lambda grad: grad * MASK)),
    "a clipped gradient": changed(
        lambda net: net[2].bias.register_hook(lambda grad: grad.clamp(-0.05, 0.05))
    ),
    "a clipped gradient of a layer used twice": changed(
        lambda net: net.layer.weight.register_hook(lambda grad: grad.clamp(-0.05, 0.05)),
        with_layer(lambda self, x: self.layer(self.layer(x))),
    ),
    "a hook on an activation": with_layer(clipping_activations),
    "a full backward hook": changed(lambda net: net[2].register_full_backward_hook(clip_input_gradient)),
    "a loss added in the backward pass": with_layer(experts, one=lambda: nn.Linear(3, 3)),
    "data of a trained codebook": with_layer(moving_codebook, codebook=trained_codebook),
    "data of a frozen codebook": with_layer(moving_codebook, codebook=frozen_codebook),
    "data of a buffer": with_layer(moving_codebook, {"codebook": torch.eye(3)}),
    "assigned data, trained": with_layer(assigned_codebook, codebook=trained_codebook),
    "assigned data, frozen": with_layer(assigned_codebook, codebook=frozen_codebook),
    "clamped weights": with_layer(clamped),
    "data of a view": with_layer(one_row),
    "a frozen backbone in eval mode": changed(
        lambda net: net[1].requires_grad_(False).eval(),
        lambda: mlp(mlp(nn.BatchNorm1d(3), nn.Dropout(0.5))),
    ),
    "statistics held by eval": changed(lambda net: net[1].eval(), lambda: mlp(nn.BatchNorm1d(3))),
    "only the head in training mode": changed(
        lambda net: net.eval()[3].train(), lambda: mlp(nn.BatchNorm1d(3), nn.Dropout(0.5))
    ),
    "a cache of constants": with_layer(cached, table=lambda: None),
    "notes that no later call reads": with_layer(noting),
    "pruning": changed(lambda net: prune.l1_unstructured(net[0], "weight", 0.5)),
    "an orthogonal weight": changed(lambda net: parametrizations.orthogonal(net[0], orthogonal_map="cayley")),
}


@WAYS
@pytest.mark.parametrize("name", SAME)
def test_it_trains_as_in_an_ordinary_loop(name, way):
    net = build(SAME[name])
    step, state = training(net)
    with untouched(net, state):
        trained = fold(way(step), state, BATCHES)
    assert_close(values(net, trained), by_a_loop(SAME[name]), 1e-10)


@pytest.mark.inductor
@pytest.mark.parametrize(
    "name", ["a clipped gradient", "data of a trained codebook", "data of a frozen codebook"]
)
def test_a_compiled_fit_trains_as_in_an_ordinary_loop(name):
    run = pf.fit(build(SAME[name]), pf.optim.sgd(0.1), "mse", BATCHES, epochs=1, compile=True)
    assert run.compiled
    assert_close(pf.state_dict(run.model), by_a_loop(SAME[name]), 1e-10)


@pytest.mark.parametrize("name", ["a clipped gradient", "a hook on an activation", "clamped weights"])
def test_each_member_of_a_vmapped_step_trains_as_in_an_ordinary_loop(name):
    net = build(SAME[name])
    step, state = training(net)
    both = fold(torch.func.vmap(step, (0, None)), pf.tree.stack([state, state]), BATCHES)
    assert_close(values(net, pf.tree.map(lambda x: x[1], both)), by_a_loop(SAME[name]), 1e-10)


@pytest.mark.filterwarnings("ignore::purefit.EagerWarning", "ignore::DeprecationWarning")
@WAYS
def test_an_observer_keeps_its_range(way):
    step, state = training(net := build(observed))
    assert_close(values(net, fold(way(step), state, BATCHES)), by_a_loop(observed), 1e-10)


@WAYS
def test_an_embedding_keeps_its_norm(way):
    def make():
        return nn.Embedding(5, 3, max_norm=0.5)

    batches = [(x.argmax(1), y) for x, y in BATCHES]
    step, state = training(net := build(make))
    assert_close(values(net, fold(way(step), state, batches)), by_a_loop(make, batches=batches), 1e-7)


@WAYS
def test_each_micro_batch_sees_the_writes_of_the_one_before(way):
    net = build(SAME["data of a trained codebook"])
    step, state = training(net, accumulate=True)
    found = values(net, way(step)(state, BATCHES)[0])
    for x, y in BATCHES:
        (functional.mse_loss(net(x), y) / len(BATCHES)).backward()
    torch.optim.SGD(net.parameters(), 0.1).step()
    assert_close(found, dict(net.state_dict()), 1e-10)


def test_a_hook_that_is_added_later_is_seen_by_a_compiled_step():
    step, state = training(net := build(mlp))
    step = pf.jit(step, backend="eager")
    step(state, BATCHES[0])
    with net[0].weight.register_hook(torch.zeros_like):
        assert_identical(step(state, BATCHES[0])[0].params["0.weight"], state.params["0.weight"])
    assert not step(state, BATCHES[0])[0].params["0.weight"].equal(state.params["0.weight"])


@WAYS
def test_freezing_a_backbone_puts_it_in_eval_mode(way):
    net = build(lambda: mlp(mlp(nn.BatchNorm1d(3), nn.Dropout(0.5))))
    step, state = training(pf.freeze(pf.from_module(net), "1"))
    expected = by_a_loop(SAME["a frozen backbone in eval mode"])
    assert_close(values(net, fold(way(step), state, BATCHES)), expected, 1e-10)


class Pretrained(nn.Sequential):
    @classmethod
    def from_pretrained(cls):
        return cls(nn.Linear(3, 3), nn.Dropout(0.5)).eval()


@pytest.mark.parametrize(
    ("make", "drops"),
    [
        (lambda: mlp(nn.Dropout(0.5)).eval(), True),
        (lambda: mlp(Pretrained.from_pretrained()), True),
        (lambda: mlp(Pretrained.from_pretrained().requires_grad_(False)), False),
        (lambda: mlp(nn.Dropout(0.5).eval()), False),
    ],
)
def test_eval_mode_stays_where_it_was_chosen(make, drops):
    model = pf.from_module(build(make))
    outputs = [model.apply(model.params, model.buffers, KEY, X, train=train)[0] for train in (True, False)]
    assert torch.equal(*outputs) != drops


# What is refused


def warming_up(self, x):
    self.calls += 1
    return self.layer(x) * (self.calls > 2)


def recurrent(self, x):
    self.h = self.layer(x + (0 if self.h is None else self.h.detach()))
    return self.h


def averaging(self, x):
    self.mean = 0.9 * self.mean + 0.1 * x.mean()
    return self.layer(x - self.mean)


def in_a_tensor(self, x):
    return self.layer(x - self.mean.add_(x.mean()))


def in_a_dict(self, x):
    self.state["calls"] += 1
    return self.layer(x) / self.state["calls"]


def in_an_object(self, x):
    self.clock.time += 1
    return self.layer(x) / self.clock.time


def in_a_queue(self, x):
    self.queue.append(x)
    return self.layer(torch.stack(list(self.queue)).mean(0))


def from_the_first_batch(self, x):
    if self.scale is None:
        self.scale = x.std()
    return self.layer(x / self.scale)


def initialised_once(self, x):
    if not self.ready:
        self.layer.bias.data.copy_(x.mean(0))
        self.ready = True
    return self.layer(x)


def not_declared(self, x):
    self.steps = getattr(self, "steps", 0) + 1
    return self.layer(x) / self.steps


def ties(self, x):
    self.other.weight = self.layer.weight
    return self.other(self.layer(x))


def ties_data(self, x):
    self.other.weight.data = self.layer.weight.data.T
    return self.other(self.layer(x))


REFUSED = {
    "Net.calls changes": with_layer(warming_up, calls=lambda: 0),
    "Net.h changes": with_layer(recurrent, h=lambda: None),
    "Net.h changes in one call": with_layer(recurrent, {"h": None}),
    "Net.mean changes": with_layer(averaging, mean=lambda: 0.0),
    "Net.mean changes in one call": with_layer(in_a_tensor, mean=lambda: torch.zeros(())),
    "Net.state.calls": with_layer(in_a_dict, state=lambda: {"calls": 0}),
    "Net.clock.time": with_layer(in_an_object, clock=lambda: types.SimpleNamespace(time=0)),
    "Net.queue": with_layer(in_a_queue, queue=lambda: collections.deque(maxlen=3)),
    "Net.scale": with_layer(from_the_first_batch, scale=lambda: None),
    "Net.ready": with_layer(initialised_once, ready=lambda: False),
    "Net.steps": with_layer(not_declared),
    "assigns to the parameter 'weight'": with_layer(ties, other=lambda: nn.Linear(3, 3)),
    "other.weight shares its memory with layer.weight": with_layer(ties_data, other=lambda: nn.Linear(3, 3)),
    "2.weight shares its memory": changed(
        lambda net: setattr(net[2], "weight", nn.Parameter(net[0].weight.T))
    ),
    "post-accumulate": changed(lambda net: net[0].bias.register_post_accumulate_grad_hook(print)),
}


@WAYS
@pytest.mark.parametrize("message", REFUSED)
def test_what_a_state_cannot_carry_is_refused_by_name(message, way):
    net = build(REFUSED[message])
    before = {name: x for name, x in vars(net).items() if not isinstance(x, torch.Tensor)}
    with pytest.raises(pf.ConfigError, match=message):
        step, state = training(net)
        way(step)(state, BATCHES[0])
    assert vars(net).items() >= before.items()
    assert getattr(net, "state", {"calls": 0}) == {"calls": 0} and not getattr(net, "queue", ())


def with_reset(self, x, reset):
    if reset:
        self.h = None
    return recurrent(self, x)


def once_full(self, x):
    self.queue.append(x)
    return self.layer(x - torch.cat(list(self.queue)).mean(0) if len(self.queue) == 3 else x)


@WAYS
@pytest.mark.parametrize(
    ("make", "inputs"),
    [
        (with_layer(with_reset, h=lambda: None), [(X, True), (X, False)]),
        (with_layer(with_reset, {"h": None}), [(X, True), (X, False)]),
        (with_layer(once_full, queue=lambda: collections.deque(maxlen=3)), [X] * 3),
    ],
)
@pytest.mark.filterwarnings("ignore::purefit.EagerWarning")
def test_state_that_only_a_later_batch_reads_is_refused_then(make, inputs, way):
    step, state = training(build(make))
    state, _ = (step := way(step))(state, (inputs[0], Y))
    with pytest.raises(pf.ConfigError, match=r"Net\.(h|queue) changes"):
        fold(step, state, [(x, Y) for x in inputs[1:]])


def test_an_attribute_that_keeps_track_of_a_buffer_is_refused():
    def growing(self, x):
        if len(x) > self.longest:
            self.longest, self.scale = len(x), self.scale / len(x)
        return self.layer(x * self.scale)

    step, state = training(build(with_layer(growing, {"scale": torch.ones(())}, longest=lambda: 2)))
    with pytest.raises(pf.ConfigError, match=r"Net\.longest"):
        step(state, BATCHES[0])


def test_a_cache_of_the_weights_in_evaluation_never_goes_stale():
    def caching(self, x):
        if "table" not in self.cache:
            self.cache["table"] = self.layer.weight.exp()
        return x @ self.cache["table"]

    model = pf.from_module(build(with_layer(caching, cache=dict)))
    for params in model.params, pf.tree.map(torch.neg, model.params):
        assert_close(model.apply(params, {}, KEY, X, train=False)[0], X @ params["layer.weight"].exp())


@WAYS
@pytest.mark.parametrize(
    "change", [lambda net: net.append(nn.Tanh()), lambda net: net.__setitem__(0, nn.Linear(3, 3).double())]
)
def test_a_layer_that_is_changed_after_from_module_is_refused(change, way):
    step, state = training(net := build(mlp))
    (step := way(step))(state, BATCHES[0])
    change(net)
    with pytest.raises(pf.ConfigError, match="after from_module"):
        step(state, BATCHES[0])


def test_a_log_in_the_module_gets_one_entry_for_each_call():
    def logging(self, x):
        self.seen.append(x)
        self.latest["output"] = self.layer(x)
        return self.latest["output"]

    step, state = training(net := build(with_layer(logging, seen=list, latest=dict)))
    fold(step, state, BATCHES)
    assert_identical(net.seen, [x for x, _ in BATCHES])


def test_a_criterion_that_writes_to_the_module_is_refused():
    net = build(mlp)
    step, state = training(
        net, lambda output, y: (net[0].bias.data.zero_(), functional.mse_loss(output, y))[1]
    )
    with untouched(net, state), pytest.raises(pf.ConfigError, match=r"criterion .* writes to 0\.bias"):
        step(state, BATCHES[0])


# Loss functions of one's own


def own_step(net, loss_of):
    model, optimizer = pf.from_module(net), pf.optim.sgd(0.1)

    def loss_fn(params, buffers, batch, key):
        output, new = model.apply(params, buffers, key, batch[0], train=True)
        return loss_of(functional.mse_loss(output, batch[1]), buffers, new)

    step = pf.make_train_step(pf.gradient(loss_fn), optimizer)
    return step, pf.init_state(model.params, optimizer, buffers=model.buffers)


@WAYS
@pytest.mark.parametrize("returned", [lambda old, new: None, lambda old, new: old])
def test_dropped_statistics_are_refused(returned, way):
    net = build(lambda: mlp(nn.BatchNorm1d(3)))
    step, state = own_step(net, lambda value, *buffers: pf.Loss.mean(value, 6, returned(*buffers)))
    with pytest.raises(pf.ConfigError, match=r"its buffer '1\..*drops"):
        way(step)(state, BATCHES[0])


def test_constant_buffers_need_not_be_returned():
    make = with_layer(lambda self, x: self.layer(x) * self.scale, {"scale": torch.full((3,), 2.0)})
    step, state = own_step(net := build(make), lambda value, *_: pf.Loss.mean(value, 6))
    assert_close(values(net, fold(step, state, BATCHES)), by_a_loop(make))


@WAYS
def test_a_loss_function_reads_what_forward_has_left(way):
    net, twin = build(SAME["notes that no later call reads"]), []
    step, state = own_step(net, lambda value, *_: pf.Loss.mean(value + net.hidden.square().mean(), 6))
    expected = by_a_loop(
        changed(twin.append, SAME["notes that no later call reads"]),
        lambda output, y: functional.mse_loss(output, y) + twin[0].hidden.square().mean(),
    )
    with untouched(net):
        assert_close(values(net, fold(way(step), state, BATCHES)), expected)


@WAYS
def test_a_penalty_on_the_modules_own_weights_is_refused(way):
    net = build(mlp)
    step, state = own_step(net, lambda value, *_: pf.Loss.mean(value + net[2].weight.square().sum(), 6))
    with pytest.raises(pf.ConfigError, match=r"use params\['2.weight'\]"):
        way(step)(state, BATCHES[0])


def test_a_loss_that_only_calls_the_module_is_refused_under_vmap():
    net = build(mlp)
    grad_fn = pf.gradient(lambda params, buffers, x, key: pf.Loss(net(x).sum(), 1))
    with pytest.raises(pf.ConfigError, match="nothing would be trained"):
        torch.func.vmap(lambda params: grad_fn(params, {}, X, KEY)[0])({"w": torch.ones(2, 3)})


DRAWS = {
    "randn_like": torch.randn_like,
    "a permutation": lambda x: x[torch.randperm(len(x))],
    "torch's beta": lambda x: x * torch.distributions.Beta(0.4, 0.4, validate_args=False).sample(),
    "NumPy's beta": lambda x: x * np.random.beta(0.4, 0.4),
}


@pytest.mark.filterwarnings("ignore::purefit.EagerWarning")
@pytest.mark.parametrize("in_criterion", [False, True])
@pytest.mark.parametrize("name", DRAWS)
def test_a_draw_in_a_loss_follows_the_key(name, in_criterion):
    def loss_fn(params, buffers, batch, key):
        return pf.Loss((params["0.weight"].sum() * DRAWS[name](batch[0]) * batch[1]).sum(), 1)

    model = pf.from_module(net := build(mlp))
    supervised = pf.supervised(model, lambda output, y: functional.mse_loss(DRAWS[name](output), y))
    grad_fn = pf.gradient(supervised if in_criterion else loss_fn)
    jitted, results = pf.jit(grad_fn, backend="eager"), []
    for seed in 0, 1:
        arguments = model.params, {}, BATCHES[0], pf.random.key(seed)
        with untouched(net):
            results.append(grad_fn(*arguments))
            assert_close(jitted(*arguments), results[-1])
        torch.manual_seed(seed + 5), np.random.seed(seed)
        assert_identical(grad_fn(*arguments), results[-1])
    assert results[0][1].total != results[1][1].total


def test_the_criterion_and_the_model_draw_apart():
    net = build(with_layer(lambda self, x: torch.randn_like(x) + 0 * self.layer(x)))
    step, state = training(net, lambda output, y: (output - torch.randn_like(output)).square().mean())
    assert step(state, BATCHES[0])[1]["loss"] > 0.5


def test_a_jitted_function_inside_a_loss_draws_anew_for_each_key():
    noise = pf.jit(torch.randn_like, backend="eager")
    grad_fn = pf.gradient(lambda w, buffers, x, key: pf.Loss((w * noise(x)).sum(), 1))
    grads = [grad_fn(X, {}, X, pf.random.key(seed))[0] for seed in (0, 1, 0)]
    assert grads[0].equal(grads[2]) and not grads[0].equal(grads[1])


class Tempered(nn.Module):
    def __init__(
        self, forward=lambda self, output, y: functional.mse_loss(output / self.tau * self.scale, y)
    ):
        super().__init__()
        self.function, self.tau = forward, 1.0
        self.register_buffer("scale", torch.ones(()))

    def forward(self, output, y):
        return self.function(self, output, y)


@WAYS
@pytest.mark.parametrize(
    "change", [lambda loss: setattr(loss, "tau", 4.0), lambda loss: loss.scale.fill_(0.25)]
)
def test_a_change_to_a_loss_module_acts(change, way):
    step, state = training(net := build(mlp), loss := Tempered())
    step = way(step)
    step(state, BATCHES[0])
    change(loss)
    assert_close(step(state, BATCHES[0])[1]["loss"], functional.mse_loss(net(X) / 4, Y).detach())


def annealing(self, output, y):
    self.tau *= 0.9
    return functional.mse_loss(output / self.tau, y)


def centring(self, output, y):
    return functional.mse_loss(output - self.scale.lerp_(output.detach().mean(), 0.1), y)


@WAYS
@pytest.mark.parametrize("forward", [annealing, centring])
def test_a_loss_module_with_a_state_is_refused(forward, way):
    step, state = training(build(mlp), loss := Tempered(forward).double())
    with untouched(loss), pytest.raises(pf.ConfigError, match=r"Move .* into the model"):
        way(step)(state, BATCHES[0])
