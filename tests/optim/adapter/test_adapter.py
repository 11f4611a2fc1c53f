"""Any optimizer or scheduler of torch's trains as it does in an ordinary loop."""

import collections
import copy
import pickle
import random
import sys

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.optim import lr_scheduler as schedulers

import purefit as pf
from purefit import optim
from purefit.errors import ConfigError, PurefitError, RunFolderError, TransformError
from tests.helpers import Graphs, assert_close, assert_identical, examples, fold

BATCHES = [examples(8, seed, torch.float32) for seed in range(4)]  # a mean over 8 rounds as its sum does
VALID = [examples(8, 9, torch.float32)]


def network():
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(3, 6), nn.Tanh(), nn.Linear(6, 1), nn.Flatten(0))
    net[2].bias.requires_grad_(False)
    return net


def groups(net):
    return [{"params": net[0].parameters(), "lr": 0.02}, {"params": net[2].parameters(), "weight_decay": 0.1}]


class Fading(torch.optim.Adam):
    """It counts in an attribute, which `state_dict` lacks, and changes the gradients before it steps."""

    def __init__(self, params):
        super().__init__(params, lr=0.05)
        self.calls, self.norms = 0, collections.deque(maxlen=3)
        self.gains = {id(x): np.float32(2) for group in self.param_groups for x in group["params"]}
        self.noise = np.random.default_rng(0)

    def step(self, closure=None):
        self.calls += 1
        for x in (x for group in self.param_groups for x in group["params"] if x.grad is not None):
            self.norms.append(x.grad.abs().sum(0, keepdim=True).sum().reshape(1))
            x.grad.mul_(self.gains[id(x)] / self.calls).add_(sum(self.norms) * 0.01 * self.noise.random())
        return super().step(closure)


class Lookahead(torch.optim.Optimizer):
    """It wraps another, counts in its groups, and makes its state only in step `k`."""

    def __init__(self, inner, k=5):
        self.inner, self.param_groups, self.defaults, self.state = inner, inner.param_groups, {}, {}
        for group in self.param_groups:
            group.update(k=k, taken=0)

    @torch.no_grad()
    def step(self):
        self.inner.step()
        for group in self.param_groups:
            group["taken"] += 1
            for x in group["params"] if group["taken"] % group["k"] == 0 else ():
                x.copy_(self.state.setdefault(x, x.clone()).lerp_(x, 0.5))


class Sharpness(torch.optim.SGD):
    """It descends by the gradient at a point further uphill."""

    @torch.no_grad()
    def step(self, closure=None):
        ascents = {x: 0.05 * x.grad for x in self.param_groups[0]["params"] if x.grad is not None}
        for x, ascent in ascents.items():
            x.add_(ascent)
        with torch.enable_grad():
            closure()
        for x, ascent in ascents.items():
            x.sub_(ascent)
        super().step()


def adamw(net):
    return torch.optim.AdamW(groups(net), lr=0.05)


def sequential(net):
    optimizer = adamw(net)
    parts = [schedulers.LinearLR(optimizer, 0.1, total_iters=3), schedulers.CosineAnnealingLR(optimizer, 9)]
    return {"scheduler": schedulers.SequentialLR(optimizer, parts, [3]), "interval": "step"}


def plateau(net, **options):
    return schedulers.ReduceLROnPlateau(adamw(net), patience=0, threshold=0.5, **options)


SPECS = {
    "Adafactor": lambda net: torch.optim.Adafactor(groups(net)),
    "ASGD": lambda net: torch.optim.ASGD(groups(net), t0=3),
    "Rprop": lambda net: torch.optim.Rprop(net.named_parameters()),
    "transformers": lambda net: transformers.optimization.Adafactor(net.parameters(), beta1=0.9),
    "subclass": lambda net: Fading(groups(net)),
    "wrapper": lambda net: Lookahead(adamw(net)),
    "closure": lambda net: Sharpness(net.parameters(), lr=0.05, momentum=0.5),
    "LBFGS": lambda net: torch.optim.LBFGS(net[0].parameters(), 0.1, max_iter=3, history_size=4),
    "line search": lambda net: torch.optim.LBFGS(
        net.parameters(), max_iter=4, history_size=5, line_search_fn="strong_wolfe"
    ),
    "warm-up": lambda net: transformers.get_linear_schedule_with_warmup(adamw(net), 3, 12),
    "one cycle": lambda net: schedulers.OneCycleLR(adamw(net), [0.1, 0.2], total_steps=12),
    "cyclic": lambda net: schedulers.CyclicLR(torch.optim.SGD(groups(net), momentum=0.5), 0.01, 0.1, 2),
    "sequential": sequential,
    "milestones": lambda net: {"scheduler": schedulers.MultiStepLR(adamw(net), [1, 2]), "interval": "epoch"},
    "tensor rate": lambda net: {
        "scheduler": schedulers.ExponentialLR(torch.optim.Adam(net.parameters(), torch.tensor(0.1)), 0.8),
        "interval": "step",
    },
    "plateau": plateau,
}


def ordinary_loop(make, epochs=3, batches=BATCHES, max_norm=None):
    """The trained weights, and the first group's rate in each epoch's last update."""
    spec = make(net := network())
    scheduler = spec["scheduler"] if isinstance(spec, dict) else spec if hasattr(spec, "optimizer") else None
    optimizer, watches = getattr(scheduler, "optimizer", spec), hasattr(scheduler, "patience")
    each_epoch, rates = watches or (isinstance(spec, dict) and spec["interval"] == "epoch"), []
    for _ in range(epochs):
        for x, y in batches:

            def closure(x=x, y=y):
                net.zero_grad()
                (loss := nn.functional.mse_loss(net(x), y)).backward()
                if max_norm:
                    nn.utils.clip_grad_norm_(net.parameters(), max_norm)
                return loss

            closure()
            optimizer.step(*[closure] * isinstance(optimizer, (torch.optim.LBFGS, Sharpness)))
            rate = copy.deepcopy(optimizer.param_groups[0]["lr"])
            if scheduler and not each_epoch:
                scheduler.step()
        rates.append(rate and float(rate))
        if each_epoch:
            scheduler.step(*[nn.functional.mse_loss(net(VALID[0][0]), VALID[0][1]).item()] * watches)
    return dict(net.state_dict()), rates


def fitted(make, epochs=3, **options):
    net = network()
    return pf.fit(net, make(net), "mse", BATCHES, VALID, epochs=epochs, progress=False, **options)


def composed(make, *before, net=None, wrap=lambda grad_fn: grad_fn):
    model = pf.from_module(net := net or network())
    optimizer = optim.chain(*before, optim.resolve(make(net), dict(net.named_parameters())))
    step = pf.make_train_step(wrap(pf.gradient(pf.supervised(model, "mse"))), optimizer)
    return step, pf.init_state(model.params, optimizer, buffers=model.buffers)


def weights(state):
    return state.params | state.buffers


@pytest.mark.parametrize("name", SPECS)
def test_fit_has_the_bits_of_an_ordinary_loop_and_resumes_on_them(name, tmp_path):
    expected, rates = ordinary_loop(SPECS[name])
    whole = fitted(SPECS[name])
    assert_identical(weights(whole.state), expected)
    assert [row.get("learning_rate") for row in whole.history] == rates
    fitted(SPECS[name], 1, run_dir=tmp_path)
    assert_identical(fitted(SPECS[name], run_dir=tmp_path).state, whole.state)


@pytest.mark.parametrize("name", ["subclass", "line search", "sequential"])
def test_a_step_changes_neither_its_state_nor_the_users_objects(name):
    spec = SPECS[name](net := network())
    objects = spec["scheduler"] if isinstance(spec, dict) else spec
    before = repr((vars(objects), optim.specs.torch_optimizer(spec).state_dict(), net.state_dict()))
    step, first = composed(lambda _: spec, net=net)
    state = fold(step, first, BATCHES)
    kept = pf.tree.map(torch.clone, state)
    assert_identical(step(state, BATCHES[0]), step(state, BATCHES[0]))
    assert_identical(state, kept)
    assert repr((vars(objects), optim.specs.torch_optimizer(spec).state_dict(), net.state_dict())) == before
    assert all(x.grad is None for x in net.parameters())


@pytest.mark.parametrize("donate", [False, True])
@pytest.mark.parametrize("name", ["LBFGS", "one cycle"])
def test_under_jit_the_gradient_is_compiled_once(name, donate):
    (step, state), graphs = composed(SPECS[name]), Graphs()
    assert_close(
        weights(fold(pf.jit(step, donate, backend=graphs), state, BATCHES)),
        weights(fold(step, state, BATCHES)),
        1e-4,
    )
    assert len(graphs) == 1


def test_torch_compile_leaves_the_update_to_python():
    step, state = composed(SPECS["one cycle"])
    compiled = torch.compile(step, backend="eager")
    assert_close(weights(fold(compiled, state, BATCHES)), weights(fold(step, state, BATCHES)), 1e-6)


def test_a_large_model_in_fit(monkeypatch):
    monkeypatch.setattr(sys.modules[pf.fit.__module__], "_LARGE", 1)
    assert_identical(weights(fitted(plateau).state), ordinary_loop(plateau)[0])


def test_links_before_it_act_on_each_gradient_of_a_closure():
    step, state = composed(SPECS["closure"], optim.clip_by_global_norm(0.1))
    expected, _ = ordinary_loop(SPECS["closure"], 1, max_norm=0.1)
    assert_close(weights(fold(step, state, BATCHES)), expected, 1e-6)


def test_a_closure_evaluates_all_micro_batches():
    step, state = composed(SPECS["LBFGS"], wrap=pf.accumulate)
    halves = [[(x[:3], y[:3]), (x[3:], y[3:])] for x, y in BATCHES]
    assert_close(weights(fold(step, state, halves)), ordinary_loop(SPECS["LBFGS"], 1)[0], 1e-4)


@settings(max_examples=10)
@given(st.sampled_from(["line search", "one cycle", "wrapper"]), st.lists(st.integers(0, 4), max_size=8))
def test_a_skipped_update_leaves_no_trace(name, order):
    batches = [*BATCHES, (BATCHES[0][0] * torch.nan, BATCHES[0][1])]
    step, state = composed(SPECS[name])
    expected, _ = ordinary_loop(SPECS[name], 1, [batches[i] for i in [0, *order] if i < 4])
    assert_identical(weights(fold(step, state, [batches[i] for i in [0, *order]])), expected)


def test_epochs_by_hand():
    step, state = composed(SPECS["milestones"], optim.clip_by_value(1e9))
    for _ in range(3):
        state = fold(step, state, BATCHES)
        state = state.replace(opt_state=optim.end_epoch(step.optimizer, state.opt_state))
    assert_identical(weights(state), ordinary_loop(SPECS["milestones"])[0])
    with pytest.raises(ConfigError, match="no torch scheduler"):
        optim.end_epoch(optim.adam(), ())


def test_noise_follows_the_key_and_leaves_the_global_generators_alone():
    class Langevin(torch.optim.SGD):
        @torch.no_grad()
        def step(self):
            for x in self.param_groups[0]["params"]:
                x.add_(torch.randn_like(x) * random.random())

    step, state = composed(lambda net: Langevin(net.parameters()))
    before = torch.get_rng_state(), random.getstate()
    results = [step(state.replace(key=pf.random.key(seed)), BATCHES[0])[0].params for seed in (1, 1, 2)]
    assert_identical(results[0], results[1])
    assert not results[0]["0.bias"].equal(results[2]["0.bias"])
    assert torch.get_rng_state().equal(before[0]) and random.getstate() == before[1]


def test_hyper_parameters_can_be_set_and_a_scheduled_rate_scaled():
    def scheduled(rate):
        return lambda net: {
            "scheduler": schedulers.ExponentialLR(torch.optim.SGD(net.parameters(), rate), 0.5),
            "interval": "step",
        }

    step, state = composed(scheduled(0.2))
    state = state.replace(opt_state=optim.scale_learning_rates(state.opt_state, 0.25))
    assert_identical(weights(fold(step, state, BATCHES)), ordinary_loop(scheduled(0.05), 1)[0])

    step, state = composed(lambda net: torch.optim.Rprop(net.parameters()))
    state = state.replace(
        opt_state=optim.with_hyperparameters(state.opt_state, learning_rate=0.1, etas1=0.25)
    )
    expected, _ = ordinary_loop(lambda net: torch.optim.Rprop(net.parameters(), 0.1, (0.25, 1.2)), 1)
    assert_identical(weights(fold(step, state, BATCHES)), expected)


def with_lambda(total, amsgrad=False):
    def make(net):
        optimizer = torch.optim.Adam(net.parameters(), 0.1, amsgrad=amsgrad)
        rate = schedulers.LambdaLR(optimizer, lambda step: 1 - max(step - 2, 0) / total)
        return {"scheduler": rate, "interval": "step"}

    return make


def test_a_run_folder_refuses_another_schedule(tmp_path):
    fitted(with_lambda(20), 1, run_dir=tmp_path)
    with pytest.raises(RunFolderError, match=r"scheduler\.settings"):
        fitted(with_lambda(40), run_dir=tmp_path)


def test_a_run_that_goes_on_under_another_scheduler_follows_it_from_the_same_step():
    run = fitted(with_lambda(40), resume=fitted(with_lambda(20), 1))
    assert [row["learning_rate"] for row in run.history[1:]] == ordinary_loop(with_lambda(40))[1][1:]


def test_a_state_of_an_optimizer_with_other_switches_is_refused():
    earlier = fitted(lambda net: torch.optim.Rprop(net.parameters()), 1)
    with pytest.raises(ConfigError, match="other groups or switches"):
        fitted(lambda net: torch.optim.Rprop(net.parameters(), maximize=True), resume=earlier)


def test_a_plateau_scheduler_watches_what_it_is_told_to():
    run = fitted(lambda net: {"scheduler": plateau(net, mode="max"), "monitor": "step"}, 4)
    assert [row["learning_rate"] for row in run.history] == pytest.approx([0.02, 0.02, 0.02, 0.002])


def test_bf16_weights_learn_from_small_updates():
    named = {"w": nn.Parameter(torch.ones(2, dtype=torch.bfloat16))}
    optimizer = optim.resolve({"optimizer": torch.optim.SGD(named.values(), 1e-3)}, named)
    step = pf.make_train_step(pf.gradient(lambda p, *_: pf.Loss(p["w"].float().sum(), 1)), optimizer)
    assert (fold(step, pf.init_state(named, optimizer), [None] * 20).params["w"] - 0.98).abs().max() < 0.004


def test_complex_parameters_and_sparse_gradients():
    def loss(w):
        return (w[:1] - 2).abs().square().sum()

    for kind, dtype in (torch.optim.LBFGS, torch.complex64), (torch.optim.SparseAdam, torch.float32):
        theirs = kind([w := nn.Parameter(torch.ones(2, 2, dtype=dtype))], 0.01)
        ours = optim.resolve(theirs, {"w": w})
        step = pf.make_train_step(pf.gradient(lambda p, *_: pf.Loss(loss(p["w"]), 1)), ours)
        state = fold(step, pf.init_state({"w": w}, ours), [None] * 2)

        def closure(w=w):
            [grad] = torch.autograd.grad(value := loss(w), w)
            w.grad = grad if w.is_complex() else grad.to_sparse(1)
            return value.detach()

        theirs.step(closure), theirs.step(closure)
        assert_close(state.params["w"], w.detach(), 1e-6)


def test_it_pickles():
    step, state = composed(SPECS["warm-up"])
    twin = pf.make_train_step(step.grad_fn, pickle.loads(pickle.dumps(step.optimizer)))
    assert_identical(fold(twin, state, BATCHES), fold(step, state, BATCHES))


def test_state_that_comes_late_needs_more_trial_steps():
    with pytest.raises(ConfigError, match=r"new tensor state\.0\.weight .*trial_steps"):
        fitted(lambda net: Lookahead(adamw(net), 14), 4)
    run = fitted(lambda net: {"optimizer": Lookahead(adamw(net), 14), "trial_steps": 14}, 4)
    assert_identical(weights(run.state), ordinary_loop(lambda net: Lookahead(adamw(net), 14), 4)[0])


def having(**attributes):
    def make(net):
        optimizer = Fading(net.parameters())
        vars(optimizer).update({name: get(net) for name, get in attributes.items()})
        return optimizer

    return make


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda net: schedulers.StepLR(adamw(net), 1), "say when the StepLR steps"),
        (lambda net: {"scheduler": plateau(net), "interval": "batch"}, "'step' or 'epoch'"),
        (lambda net: {"scheduler": plateau(net), "frequency": 2}, "no option"),
        (lambda net: {"scheduler": plateau(net), "optimizer": adamw(net)}, "of that AdamW"),
        (lambda net: {"scheduler": plateau(net), "monitor": "bleu"}, "no 'bleu' to watch"),
        (lambda net: {"optimizer": adamw(net), "interval": "step"}, "no 'scheduler'"),
        (lambda net: sequential(net)["scheduler"].optimizer, "Pass the scheduler in its place"),
        (lambda net: {**sequential(net), "monitor": "loss"}, "monitor is for"),
        (lambda net: plateau(net, mode="max"), "does not suit 'val_loss'"),
        (having(net=lambda net: net), "holds a Sequential in net"),
        (having(step=lambda net: print), "was replaced"),
        (having(flat=lambda net: (x := torch.ones(2), x[:1])), "shares memory"),
        (having(data=lambda net: net[0].bias.data), "shares memory"),
        (having(calls=lambda net: None), "fails in a trial step"),
    ],
)
def test_refusals_name_the_cause(make, message):
    with pytest.raises(PurefitError, match=message):
        fitted(make)


def test_an_optimizer_that_reads_frozen_parameters_is_refused():
    class Relative(torch.optim.SGD):
        def step(self):
            self.param_groups[0]["lr"] = 0.1 * pf.tree.norm(self.param_groups[0]["params"]).item()
            super().step()

    with pytest.raises(ConfigError, match="leave the frozen ones out"):
        fitted(lambda net: Relative(net.parameters()))


def test_a_hook_that_steps_the_users_scheduler_is_refused():
    net = network()
    scheduler = schedulers.OneCycleLR(adamw(net), 0.1, total_steps=50)
    scheduler.optimizer.step()

    def hook(event):
        if isinstance(event, pf.hooks.EpochEnd):
            scheduler.step()

    with pytest.raises(ConfigError, match="param_groups have changed"):
        pf.fit(net, scheduler, "mse", BATCHES, epochs=2, hooks=[hook], progress=False)


def test_what_it_cannot_do_is_refused():
    step, state = composed(SPECS["Adafactor"])
    with pytest.raises(TransformError, match="neither vmapped"):
        pf.tree.vmap(lambda one: step(one, BATCHES[0]), pf.tree.stack([state, state]))
    with pytest.raises(ConfigError, match="final form"):
        step.optimizer.init(pf.tree.cast(state.params, torch.float64))
    step, state = composed(SPECS["LBFGS"])
    with pytest.raises(ConfigError, match="evaluates the loss itself"):
        step.optimizer.update(state.params, state.opt_state, state.params)


def test_an_optimizer_with_other_weights_for_evaluation_is_refused():
    class ScheduleFree(torch.optim.SGD):
        def train(self): ...

        def eval(self): ...

    net = torch.nn.Linear(2, 1)
    with pytest.raises(pf.ConfigError, match="other weights"):
        pf.fit(net, ScheduleFree(net.parameters()), "mse", [(torch.ones(1, 2), torch.ones(1, 1))], epochs=1)
