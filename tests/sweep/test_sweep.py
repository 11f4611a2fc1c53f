import dataclasses
import functools
import itertools

import numpy as np
import pytest
import scipy.stats
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import purefit as pf
from purefit.translation import ModelConfig, TrainConfig, packing, training
from purefit.translation import model as transformer
from tests.helpers import Graphs, assert_close, assert_identical, examples, fold, mlp_params, noisy_error

BATCHES = [examples(6, seed) for seed in range(3)]
RATES = [0.01, 0.03, 0.1]


def make_optimizer(rate=1.0, decay=0.01):
    return pf.optim.chain(pf.optim.clip_by_global_norm(1.0), pf.optim.adamw(rate, weight_decay=decay))


OPTIMIZER = make_optimizer()
STEP = pf.make_train_step(pf.gradient(noisy_error), OPTIMIZER)
ACCUMULATING = pf.make_train_step(pf.accumulate(pf.gradient(noisy_error)), OPTIMIZER)
FIRST = pf.sweep.init(mlp_params, OPTIMIZER, seed=range(3), learning_rate=RATES)


def alone(index):
    return pf.init_state(mlp_params(index), make_optimizer(RATES[index]), index)


@settings(max_examples=8)
@given(st.lists(st.tuples(st.integers(0, 99), st.floats(0, 0.1), st.floats(0.01, 1)), min_size=1, max_size=3))
def test_each_member_equals_its_own_run(members):
    seeds, rates, decays = zip(*members, strict=True)
    states = pf.sweep.init(mlp_params, OPTIMIZER, seeds, learning_rate=rates, weight_decay=decays)
    states = fold(pf.sweep.vmap(STEP), states, BATCHES)
    for index, (seed, rate, decay) in enumerate(members):
        optimizer = make_optimizer(rate, decay)
        step = pf.make_train_step(pf.gradient(noisy_error), optimizer)
        expected = fold(step, pf.init_state(mlp_params(seed), optimizer, seed), BATCHES)
        assert_close(pf.sweep.member(states, index), expected, 1e-9)


def make_net():
    attention = nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0, batch_first=True)
    layers = nn.Conv1d(2, 3, 1, bias=False), nn.BatchNorm1d(3), nn.Dropout(0.3), attention, nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(12, 3)).double()


NET_BATCH = pf.random.normal(pf.random.key(0), (5, 2, 4), dtype=torch.float64), torch.tensor([0, 1, 2, 0, 1])


@pytest.mark.filterwarnings("error:.*batching rule")
def test_modules_with_dropout_batch_norm_and_attention():
    optimizer, generator = make_optimizer(0.01), torch.get_rng_state()
    states = pf.sweep.init(lambda seed: make_net(), optimizer, seed=[3, 4])
    assert torch.equal(torch.get_rng_state(), generator)
    step = pf.make_train_step(
        pf.gradient(pf.supervised(make_net(), "cross_entropy", ["accuracy"])), optimizer
    )
    states = fold(pf.sweep.vmap(step), states, [NET_BATCH] * 3)
    for index, seed in enumerate([3, 4]):
        torch.manual_seed(seed)
        model = pf.from_module(make_net())
        expected = fold(step, pf.init_state(model.params, optimizer, seed, model.buffers), [NET_BATCH] * 3)
        assert_close(pf.sweep.member(states, index), expected, 1e-6)


def test_the_translation_model():
    model = ModelConfig(20, width=8, heads=2, feed_forward=8, encoder_layers=1, decoder_layers=1, dropout=0.3)
    config = TrainConfig(model, 3, 64, 16, learning_rate=0.01, warmup_steps=2, precision="fp32")
    batches = [packing.make_batch([[([5, 6, 7], [8]), ([9], [10, 11])], [([12], [13, 14])]])] * 3

    def params(seed):
        return pf.tree.cast(transformer.init(pf.random.key(seed), model), torch.float64)

    states = pf.sweep.init(params, training.make_optimizer(config), seed=[0, 1], learning_rate_scale=[1, 2])
    states = fold(pf.sweep.vmap(training.make_step(config)), states, batches)
    for seed, rate in enumerate([0.01, 0.02]):
        own = dataclasses.replace(config, learning_rate=rate)
        first = pf.init_state(params(seed), training.make_optimizer(own), seed)
        expected = fold(training.make_step(own), first, batches)
        assert_close(pf.sweep.member(states.params, seed), expected.params, 1e-6)


def test_separate_batches_accumulate_resume_and_give_each_member_its_history(tmp_path):
    each = [pf.data.batches(examples(10, seed), 4, seed) for seed in range(3)]

    def run(step, state, batches, folder, steps=5):
        return list(pf.train(step, state, batches, steps, tmp_path / folder, micro_batches=2))[-1][0]

    swept = functools.partial(run, pf.sweep.vmap(ACCUMULATING, separate=True), FIRST)
    whole = swept(pf.sweep.batches(each), "whole")
    swept(pf.sweep.batches(each), "resumed", steps=3)
    assert_identical(swept(pf.sweep.batches(each), "resumed"), whole)
    rows = pf.read_history(tmp_path / "resumed")
    assert rows == pf.read_history(tmp_path / "whole")
    for index, batches in enumerate(each):
        assert_close(
            pf.sweep.member(whole, index), run(ACCUMULATING, alone(index), batches, str(index)), 1e-9
        )
        expected = pf.read_history(tmp_path / str(index))
        assert pf.sweep.history(rows, index) == [pytest.approx(row) for row in expected]
        assert pf.sweep.curves(rows, "loss")[:, index].tolist() == pytest.approx(
            [r["loss"] for r in expected]
        )
    with pytest.raises(pf.PurefitError, match="data"):
        swept(pf.sweep.batches(each[::-1]), "whole", steps=6)


def test_the_history_of_a_single_run_leaves_vectors_out(tmp_path):
    list(pf.train(lambda x, _: (x, {"loss": x.sum(), "each_loss": x}), torch.ones(2), [0], 1, tmp_path))
    assert pf.read_history(tmp_path) == [{"loss": 2.0, "step": 1}]


def test_a_member_trains_on_alone_and_a_selection_as_a_sweep():
    step = pf.sweep.vmap(STEP)
    begun, whole = fold(step, FIRST, BATCHES[:1]), fold(step, FIRST, BATCHES)
    assert_close(fold(STEP, pf.sweep.member(begun, -1), BATCHES[1:]), pf.sweep.member(whole, 2), 1e-9)
    for which, indices in [(torch.tensor([2, 2, 0]), [2, 2, 0]), (np.array([False, True, True]), [1, 2])]:
        expected = pf.sweep.stack([pf.sweep.member(whole, index) for index in indices])
        assert_close(fold(step, pf.sweep.select(begun, which), BATCHES[1:]), expected, 1e-9)


def test_a_member_that_diverges_harms_no_other(tmp_path):
    optimizer = pf.optim.sgd()
    step = pf.sweep.vmap(pf.make_train_step(pf.gradient(noisy_error), optimizer))
    calm, wild = (pf.sweep.init(mlp_params(), optimizer, learning_rate=[0.1, rate]) for rate in (0.2, 1e200))
    *_, (states, logs) = pf.train(step, wild, BATCHES, 6, tmp_path, max_nonfinite=2)
    assert logs["nonfinite"].tolist() == [False, True]
    assert_identical(pf.sweep.member(states, 0), pf.sweep.member(fold(step, calm, BATCHES * 2), 0))
    rows = pf.read_history(tmp_path)
    assert rows[-1]["loss"] == [logs["loss"][0].item(), None]
    assert pf.sweep.summary(pf.sweep.curves(rows, "loss")).finite.tolist() == [2, 1, 1, 1, 1, 1]


def test_it_compiles_to_one_graph_for_any_settings_and_donates():
    graphs, step = Graphs(), pf.sweep.vmap(ACCUMULATING, separate=True)
    compiled = pf.jit(step, donate=True, backend=graphs)
    batches = [[pf.tree.stack(BATCHES)]] * 2
    for first in (FIRST, pf.sweep.select(FIRST, [2, 0, 0])):
        assert_close(fold(compiled, first, batches), fold(step, first, batches))
    assert len(graphs) == 1


@dataclasses.dataclass
class Record:
    x: np.ndarray
    scale: torch.Tensor
    name: str


def test_any_tree_is_a_state_and_a_batch_may_be_a_dataclass():
    def step(state, batch):
        return {**state, "sum": state["sum"] + batch.scale * batch.x.sum()}, {"name": batch.name}

    states = pf.sweep.stack([{"sum": torch.tensor(x), "gap": None, "size": 3} for x in (1.0, 2.0)])
    batch = Record(np.array([[1, 1], [2, 3]]), torch.tensor(2), "a")
    states, logs = pf.sweep.vmap(step, separate=True)(states, batch)
    assert (pf.sweep.member(states, 1), logs) == ({"sum": 12, "gap": None, "size": 3}, {"name": "a"})


def test_an_ensemble_equals_its_members_as_modules():
    states = pf.sweep.init(lambda seed: make_net(), OPTIMIZER, seed=range(3))
    x, y = NET_BATCH
    outputs = []
    for seed in range(3):
        torch.manual_seed(seed)
        outputs.append(make_net().eval()(x).detach())
    outputs, net = torch.stack(outputs, 1), make_net()
    expected = {"stack": outputs, "mean": outputs.mean(1), "probabilities": outputs.softmax(-1).mean(1).log()}
    for combine, wanted in {**expected, lambda each: each.amax(0): outputs.amax(1)}.items():
        assert_close(pf.predict(pf.sweep.ensemble(net, states, combine), x, batch_size=3), wanted.numpy())
    scores = pf.evaluate(pf.sweep.ensemble(net, states, "probabilities"), "cross_entropy", (x, y))
    assert scores["loss"] == pytest.approx(nn.functional.nll_loss(expected["probabilities"], y).item())


@given(st.lists(st.floats(-100, 100) | st.sampled_from([np.nan, np.inf, -np.inf]), min_size=1, max_size=6))
def test_a_summary_is_numpys_of_the_finite_members(values):
    kept = np.array([x for x in values if np.isfinite(x)])
    mean, low, high = (kept.mean(), kept.min(), kept.max()) if len(kept) else [np.nan] * 3
    expected = mean, kept.std(ddof=1) if len(kept) > 1 else np.nan, low, high, len(kept)
    found = pf.sweep.summary(torch.tensor(values, dtype=torch.float64)[:, None], axis=0)
    np.testing.assert_allclose([float(x) for x in found], expected, atol=1e-9)


def test_a_grid_has_every_combination():
    points = pf.sweep.grid(seed=range(2), learning_rate=torch.tensor([0.5, 0.25]), weight_decay=0.125)
    states = pf.sweep.init(mlp_params(), OPTIMIZER, **points)
    rates = pf.optim.hyperparameters(states.opt_state)["learning_rate"]
    expected = itertools.product([int(pf.random.key(seed)) for seed in range(2)], [0.5, 0.25])
    assert list(zip(states.key.tolist(), rates.tolist(), strict=True)) == list(expected)


def init(**options):
    return pf.sweep.init(mlp_params(), OPTIMIZER, **options)


def scheduled(steps):
    return pf.init_state(mlp_params(), pf.optim.sgd(pf.optim.warmup(0.1, steps)))


def batches_of(*sizes):
    return pf.sweep.batches([pf.data.batches(examples(size), 4) for size in sizes])


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: init(seed=range(3), learning_rate=[0.1, 0.2]), "'seed': 3, 'learning_rate': 2.*grid"),
        (lambda: init(seed=[]), "seed has no values"),
        (lambda: init(seed=[0.5]), "whole number"),
        (lambda: init(lr=[0.1]), "no hyper-parameter.*lr.*learning_rate"),
        (lambda: init(momentum=[0.1]), "has no link"),
        (lambda: init(learning_rate=[pf.optim.constant(1)]), "learning_rate_scale"),
        (lambda: pf.sweep.init(nn.Linear(1, 1), OPTIMIZER, buffers={}), "its own buffers"),
        (lambda: pf.sweep.stack([scheduled(2), scheduled(3)]), "different schedules of learning_rate"),
        (lambda: pf.sweep.stack([{"w": torch.ones(2)}, {"w": torch.ones(3)}]), r"w is .*\[2\].* member 1"),
        (lambda: pf.sweep.stack(alone(0)), "list of at least one"),
        (lambda: pf.sweep.vmap(STEP)(alone(0), BATCHES[0]), "no sweep: step has no axis"),
        (lambda: pf.sweep.vmap(STEP, separate=True)(FIRST, BATCHES[0]), r"3 members.*\[6, 3\]"),
        (lambda: pf.sweep.member(FIRST, 3), "no member 3 in a sweep of 3"),
        (lambda: pf.sweep.select(FIRST, [True]), "3 booleans"),
        (lambda: pf.sweep.batches([BATCHES]), "one pf.data.Batches for each"),
        (lambda: batches_of(4, 8), r"one number of batches, not \[1, 2\]"),
        (lambda: batches_of(3, 4)[0], "one shape"),
        (lambda: pf.sweep.ensemble(nn.Linear(1, 1), FIRST), "not of this model: bias"),
        (lambda: pf.sweep.ensemble(nn.Linear(1, 1), FIRST, "vote"), "combine must be"),
        (lambda: pf.sweep.history([{"loss": 1.0}], 0), "no sweep's history"),
        (lambda: pf.sweep.curves([{"loss": [1.0]}], "los"), "no row has 'los'"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises((ValueError, IndexError), match=message):
        mistake()


def test_the_standard_error_is_scipys():
    values = torch.tensor([[1.0, 2.0, 4.0, torch.nan], [0.0, 5.0, 6.0, 9.0]], dtype=torch.float64)
    expected = scipy.stats.sem(values.numpy(), axis=1, nan_policy="omit")
    np.testing.assert_allclose(pf.sweep.summary(values).stderr, expected)


def constant_ensemble(outputs, combine):
    model = pf.Model(outputs[0], {}, lambda params, buffers, key, *args, **kwargs: (params, buffers))
    joined = pf.sweep.ensemble(model, pf.sweep.stack([pf.init_state(x, OPTIMIZER) for x in outputs]), combine)
    return joined.apply(joined.params, joined.buffers, pf.random.key(0))[0]


@pytest.mark.parametrize("combine", ["mean", "probabilities"])
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_an_ensemble_leaves_out_a_member_that_is_not_finite(combine, bad):
    outputs = torch.tensor([[[1, 2, -torch.inf]], [[3, 1, -torch.inf]], [[bad, 1e30, -torch.inf]]])
    torch.testing.assert_close(constant_ensemble(outputs, combine), constant_ensemble(outputs[:2], combine))


@pytest.mark.parametrize("shape", [(2, 4), (2, 4, 1)])
def test_an_ensemble_of_probabilities_needs_classes(shape):
    with pytest.raises(ValueError, match="two or more classes"):
        constant_ensemble(torch.ones(shape), "probabilities")


def test_a_summary_takes_a_list():
    assert pf.sweep.summary([0.1, 0.2]).mean == pytest.approx(0.15)


def test_differentiable_goes_inside_the_sweep():
    inside = pf.sweep.vmap(pf.optim.differentiable(STEP))
    assert_close(inside(FIRST, BATCHES[0]), pf.sweep.vmap(STEP)(FIRST, BATCHES[0]))
    with pytest.raises(ValueError, match="one run's step"):
        pf.optim.differentiable(pf.sweep.vmap(STEP))(FIRST, BATCHES[0])
