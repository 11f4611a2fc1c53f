"""`fit`, `evaluate` and `predict` mean what an ordinary loop does with the user's module, or refuse."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

import purefit as pf
from tests.helpers import assert_close, assert_identical
from tests.module.common import Net, build, normal

X, Y = normal(33, 3), normal(33, 1, seed=1)
BATCHES = list(zip(X.split(8), Y.split(8), strict=True))


def scaled():
    net = Net(
        lambda self, x: self.body(x) * self.scale, body=nn.Sequential(nn.Linear(3, 200), nn.Dropout(0.0))
    )
    net.body.extend([nn.Linear(200, 200), nn.Linear(200, 1)])
    net.register_buffer("scale", torch.ones(()))
    return net


def fit(net, change, optimizer="sgd", when=pf.hooks.EpochEnd, wrap=lambda hook: hook, epochs=2):
    def hook(event):
        if isinstance(event, when) and event.phase == "train":
            change(event)

    return pf.fit(net, optimizer, "mse", BATCHES, epochs=epochs, hooks=[wrap(hook)], progress=False)


@pytest.mark.parametrize(
    ("when", "wrap"), [(pf.hooks.EpochEnd, pf.hooks.PerEpoch), (pf.hooks.BatchStart, lambda hook: hook)]
)
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda net, _: net.scale.fill_(10), "module's scale was changed"),
        (lambda net, _: net.scale.data.fill_(10), "module's scale was changed"),
        (lambda net, _: net.body[2].weight.data.mul_(0.5), "body.2.weight was changed"),
        (lambda net, _: setattr(net, "scale", torch.tensor(10.0)), "was replaced"),
        (lambda net, _: net.body[0].requires_grad_(False), "requires_grad of body.0.weight"),
        (lambda net, _: net.body[1].eval(), "modes have changed"),
        (lambda _, optimizer: optimizer.param_groups[0].update(lr=0.0), "param_groups have changed"),
    ],
)
def test_a_change_that_could_not_act_is_refused(change, message, when, wrap):
    net = build(scaled)
    optimizer = torch.optim.SGD(net.parameters(), 0.01)
    with pytest.raises(pf.ConfigError, match=message):
        fit(net, lambda event: change(net, optimizer), optimizer, when, wrap)


def test_a_hook_may_load_the_state_into_the_module_to_sample_from_it():
    def sample(event):
        net.load_state_dict({**event.state.params, **event.state.buffers})
        net.eval()(X).detach().numpy()

    net = build(scaled)
    assert_identical(fit(net, sample, epochs=3).state, fit(build(scaled), id, epochs=3).state)


def test_a_change_after_the_last_step_is_no_fault():
    net = build(scaled)
    assert_identical(
        fit(net, lambda event: net.scale.fill_(10), epochs=1).state, fit(build(scaled), id, epochs=1).state
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("compile", [False, pytest.param(True, marks=pytest.mark.inductor)])
def test_narrow_weights_learn_as_wide_ones_do(compile, dtype):
    net = build(lambda: nn.Linear(64, 64)).to(dtype)
    x = normal(16, 64).to(dtype)
    options = {"optimizer": pf.optim.adamw(2e-5), "loss": "mse", "data": [(x, x * 0 + 1)], "steps": 200}
    found = pf.fit(net, **options, compile=compile, progress=False).model.params["weight"]
    expected = pf.fit(copy.deepcopy(net).float(), **options, progress=False).model.params["weight"]
    assert found.dtype == dtype
    assert (found - expected).norm() < 0.05 * (expected - net.weight).norm()


def test_the_remainder_works_under_groups_and_plain_torch_compile():
    params = {"narrow": torch.ones(4, dtype=torch.bfloat16), "wide": torch.ones(4)}
    optimizer = pf.optim.by_path({"narrow": pf.optim.sgd(1e-3)}, pf.optim.sgd(1e-3))
    grad_fn = pf.gradient(lambda params, *_: pf.Loss(params["narrow"].sum() + params["wide"].sum(), 1))
    step = torch.compile(pf.make_train_step(grad_fn, optimizer), fullgraph=True, backend="aot_eager")
    state = pf.init_state(params, optimizer)
    for _ in range(100):
        state, _ = step(state, X)
    assert_close(state.params["narrow"].float(), state.params["wide"], 0.004)


@pytest.mark.parametrize("compile", [False, pytest.param(True, marks=pytest.mark.inductor)])
def test_complex_parameters_train_as_in_torch_and_resume(compile, tmp_path):
    def make():
        torch.manual_seed(0)
        weight = nn.Parameter(torch.randn(2, 1, dtype=torch.complex128))
        return Net(lambda self, x: (torch.fft.rfft(x) @ self.weight).abs(), weight=weight)

    for epochs in 1, 2:
        run = pf.fit(make(), "adamw", "mse", BATCHES, epochs=epochs, run_dir=tmp_path, compile=compile)
    optimizer = torch.optim.AdamW((net := make()).parameters())
    for x, y in BATCHES * 2:
        optimizer.zero_grad()
        functional.mse_loss(net(x), y).backward()
        optimizer.step()
    assert_close(run.model.params, dict(net.state_dict()), 1e-9)


def test_a_loss_that_differentiates_by_its_input_validates():
    net = build(lambda: nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1)))
    model = pf.from_module(net)

    def residual(call, x):
        x = x.detach().requires_grad_()
        return torch.autograd.grad(call(x).sum(), x, create_graph=True)[0].sub(1).square().mean()

    def loss_fn(params, buffers, batch, key, train=True):
        value = residual(lambda x: model.apply(params, buffers, key, x, train=train)[0], batch[0])
        return pf.Loss.mean(value, len(batch[0]))

    run = pf.fit(model, "adam", loss_fn, BATCHES, BATCHES, epochs=2)
    net.load_state_dict(pf.state_dict(run.model))
    assert run.history[-1]["val_loss"] == pytest.approx(residual(net, X).item())


def test_a_hidden_state_in_a_buffer_is_carried_through_an_evaluation():
    def forward(self, x):
        output = self.layer(x + self.hidden)
        self.hidden = (self.hidden + x.mean(0)).detach()
        return output

    net = Net(forward, layer=nn.Linear(3, 1)).double()
    net.register_buffer("hidden", torch.zeros(3).double())
    found, loss = pf.predict(net, [x for x, _ in BATCHES]), pf.evaluate(net, "mse", BATCHES)["loss"]
    expected = torch.cat([net(x) for x, _ in BATCHES]).detach()
    assert_close(torch.from_numpy(found), expected)
    assert loss == pytest.approx(functional.mse_loss(expected, Y).item())


@pytest.mark.parametrize(("rows", "batch_size"), [(33, 32), (33, 1), (1, 32)])
@pytest.mark.parametrize("width", [1, 4])
def test_a_squeezed_batch_of_one_gives_its_row(width, rows, batch_size):
    net = build(lambda: Net(lambda self, x: self.layer(x).squeeze(), layer=nn.Linear(3, width)))
    np.testing.assert_allclose(pf.predict(net, X[:rows], batch_size=batch_size), net(X).detach()[:rows])


def test_a_squeezed_batch_of_one_trains_and_validates():
    net = build(lambda: Net(lambda self, x: self.layer(x).squeeze(), layer=nn.Linear(3, 1)))
    runs = [pf.fit(one, "sgd", "mse", (X, Y[:, 0]), (X, Y[:, 0]), epochs=1) for one in (net, net.layer)]
    assert runs[0].history[0]["val_loss"] == pytest.approx(runs[1].history[0]["val_loss"])


def test_pairs_that_could_be_inputs_or_a_target_are_refused():
    class Masked(nn.Linear):
        def forward(self, x, mask=None):
            return super().forward(x) * (1 if mask is None else mask)

    net, loader = Masked(3, 1).double(), DataLoader(TensorDataset(X, Y), 8)
    with pytest.raises(pf.DataError, match=r"'mask'.*has_targets=True"):
        pf.predict(net, loader)
    np.testing.assert_allclose(pf.predict(net, loader, has_targets=True), net(X).detach())
    np.testing.assert_allclose(pf.predict(net, loader, has_targets=False), net(X, Y).detach())


def test_a_batch_object_is_moved_by_its_own_method_and_stays_as_it_was():
    class Graph:
        def __init__(self):
            self.x = X

        def to(self, device):
            self.x = self.x.to(device)
            return self

    graph = Graph()
    [(_, seen)] = pf.train(lambda state, batch: (state, batch), torch.zeros((), device="meta"), [(graph, Y)])
    assert seen[0].x.is_meta and seen[1].is_meta and graph.x is X


def test_a_bf16_state_that_was_saved_without_remainders_opens(tmp_path):
    params, optimizer = {"w": torch.ones(4, dtype=torch.bfloat16)}, pf.optim.adam()
    state = pf.init_state(params, optimizer)
    pf.checkpoint.save(tmp_path, 1, state.replace(opt_state=optimizer.init(params)))
    assert_identical(pf.checkpoint.restore(tmp_path, pf.tree.map(torch.ones_like, state)), state)


def test_a_run_folder_refuses_a_loss_with_a_state_that_it_could_not_save(tmp_path):
    calls = []

    def annealed(output, y):
        calls.append(None)
        return functional.mse_loss(output, y) * len(calls)

    with pytest.raises(pf.RunFolderError, match="state of its own"):
        pf.fit(build(scaled), "sgd", annealed, BATCHES, epochs=1, run_dir=tmp_path)


def test_a_model_of_any_trees_takes_hooks():
    model = pf.Model(torch.ones(3, 1).double(), None, lambda w, buffers, key, x, train: (x @ w, buffers))
    assert len(fit(model, id).history) == 2
