import dataclasses

import pytest
import torch

import purefit as pf
from purefit.translation import ModelConfig, packing
from purefit.translation import model as transformer
from tests.helpers import Graphs, assert_close, assert_identical, examples, fold

OPTIMIZERS = {
    "adamw": pf.optim.chain(pf.optim.adamw(pf.optim.warmup(0.01, 3)), pf.optim.moving_average(0.9)),
    "sgd": pf.optim.sgd(0.1),
    "nesterov": pf.optim.sgd(0.1, 0.9, nesterov=True, weight_decay=0.1),
    "nadam": pf.optim.nadam(),
    "adadelta": pf.optim.adadelta(),
    "lion": pf.optim.lion(),
    "clipped": pf.optim.chain(pf.optim.clip_by_global_norm(0.01), pf.optim.sgd(0.1)),
    "by_path": pf.optim.by_path({"*.bias": pf.optim.sgd(0.5)}, pf.optim.adam()),
}


@pf.nn.repeated
def block(params, x, key):
    return x + pf.random.dropout(key, pf.nn.linear(params, x).relu(), 0.25)


def loss_fn(params, buffers, batch, key):
    x, y = batch
    for layer, layer_key in zip(params["layers"], pf.random.split(key, len(params["layers"])), strict=True):
        x = block(layer, x * params["gain"], layer_key)
    # The old value of a parameter, which the update must not change under it.
    seen = {"gain": params["gain"]}
    return pf.Loss((x.mean(-1) - y).square().sum(), len(y), seen, seen)


def stack(depth, optimizer=OPTIMIZERS["adamw"], wrap=lambda grad_fn: grad_fn):
    layers = [pf.nn.init_linear(key, 3, 3) for key in pf.random.split(pf.random.key(0), depth)]
    params = pf.tree.cast({"layers": layers, "gain": torch.tensor(0.9)}, torch.float64)
    state = pf.init_state(params, optimizer, buffers={"gain": params["gain"]})
    return pf.make_train_step(wrap(pf.gradient(loss_fn)), optimizer, log_sums=True), state


def batches():
    found = [examples(8, seed) for seed in range(5)]
    found[2] = found[2][0], found[2][1] * torch.nan
    return found


def assert_same_steps(jitted, step, state, batches):
    expected = state
    for batch in batches:
        (state, logs), (expected, expected_logs) = jitted(state, batch), step(expected, batch)
        assert_close(state, expected, 1e-10)
        assert_close(*pf.tree.map(lambda x: x.double().nan_to_num(), (logs, expected_logs)), 1e-10)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_each_optimizer_steps_as_it_does_eagerly(name):
    step, state = stack(2, OPTIMIZERS[name])
    assert_same_steps(pf.jit(step, True, by_layer=True, backend="eager"), step, state, batches())


@pytest.mark.parametrize("donate", [False, True])
def test_depth_adds_no_region_and_the_first_state_keeps_its_values(donate):
    sizes = []
    for depth in (9, 14):
        step, state = stack(depth)
        before = pf.tree.copy(state)
        fold(pf.jit(step, donate, by_layer=True, backend=(graphs := Graphs())), state, batches())
        assert_identical(state, before)
        sizes.append(len(graphs))
    assert sizes[0] == sizes[1]


def test_a_wrapper_still_reads_the_old_state_after_a_donating_step():
    step, state = stack(2)

    def with_distance(state, batch):
        new, logs = step(state, batch)
        return new, {**logs, "moved": pf.tree.norm(pf.tree.map(torch.sub, new.params, state.params))}

    assert_same_steps(
        pf.jit(with_distance, True, by_layer=True, backend="eager"), with_distance, state, batches()
    )


def test_accumulation_skips_a_micro_batch_of_no_weight():
    step, state = stack(2, wrap=pf.accumulate)
    windows = [[examples(8, seed), examples(0), examples(8, seed + 5)] for seed in range(3)]
    assert_same_steps(pf.jit(step, True, by_layer=True, backend="eager"), step, state, windows)


def test_a_marked_function_is_compiled_where_its_caller_cannot_be():
    def deep(params, x):
        while x.abs().max() < 5:
            x = block(params, x, pf.random.key(0))
        return x

    arguments = {"weight": torch.ones(3, 3), "bias": torch.ones(3)}, torch.ones(8, 3) / 100
    with pytest.warns(pf.EagerWarning, match="value of a tensor"):
        assert_close(pf.jit(deep, backend=(graphs := Graphs()))(*arguments), deep(*arguments))
    assert len(graphs) == 1


@pytest.mark.parametrize("donate", [False, True])
def test_a_leaf_that_is_not_contiguous_is_updated_too(donate):
    step, state = stack(2)
    layer = state.params["layers"][0]
    layer["weight"] = layer["weight"].T
    assert_same_steps(pf.jit(step, donate, by_layer=True, backend="eager"), step, state, batches())


def test_another_backend_gets_the_whole_program_by_default():
    step, state = stack(2)
    fold(pf.jit(step, backend=(graphs := Graphs())), state, batches())
    assert len(graphs) == 1


@pytest.mark.parametrize("norm", ["pre", "post"])
def test_the_transformer_has_the_same_regions_at_any_depth(norm):
    counts = []
    for depth in (3, 5):
        config = dataclasses.replace(ModelConfig(30, 8, 2, 16, depth, depth), norm=norm)
        optimizer = pf.optim.sgd(0.1, 0.9)
        params = pf.tree.cast(transformer.init(pf.random.key(0), config), torch.float64)
        step = pf.make_train_step(pf.gradient(transformer.make_loss(config, 0.1)), optimizer)
        batch = packing.make_batch([[([5, 6, 7], [8, 9]), ([10], [11])], [([12], [13, 14, 15])]])
        jitted = pf.jit(step, True, by_layer=True, backend=(graphs := Graphs()))
        assert_same_steps(jitted, step, pf.init_state(params, optimizer), [batch] * 2)
        counts.append(len(graphs))
    assert counts[0] == counts[1]


@pytest.mark.inductor
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("by_layer", [True, False])
def test_generated_code_equals_eager_and_donation_changes_no_bit(device, by_layer):
    step, state = stack(3)
    state, data = pf.tree.to_device((state, batches()), device)
    donating = pf.jit(step, True, by_layer=by_layer)
    assert_same_steps(donating, step, state, data)
    if by_layer:
        assert_identical(fold(donating, state, data), fold(pf.jit(step), state, data))
