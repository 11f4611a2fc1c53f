import dataclasses

import pytest
import torch

import purefit as pf
from purefit.errors import PurefitError
from purefit.translation import PRESETS, ModelConfig, packing, training
from purefit.translation import model as transformer
from purefit.translation.config import changed
from tests.helpers import assert_close


@pytest.mark.parametrize(("name", "parameters"), [("wmt14-base", 63_082_496), ("wmt14-big", 214_245_376)])
def test_the_papers_sizes_and_rates(name, parameters):
    config = PRESETS[name]
    assert pf.tree.count(transformer.init(pf.random.key(0, "meta"), config.model)) == parameters
    optimizer, one = training.make_optimizer(config), torch.ones((), dtype=torch.float64)
    for number in (1, 4000, 100_000):
        state = pf.tree.map_with_path(
            lambda path, leaf, done=number - 1: leaf + done if path.endswith("count") else leaf,
            optimizer.init(one),
        )
        settings = pf.optim.hyperparameters(optimizer.update(one, state, one)[1])
        paper = config.model.width**-0.5 * min(number**-0.5, number * 4000**-1.5)
        assert [settings[x].item() for x in ("learning_rate", "beta1", "beta2", "eps")] == pytest.approx(
            [paper, 0.9, 0.98, 1e-9], rel=1e-12
        )


def test_muon_and_its_rate_equal_torchs_optimizers_over_two_cycles():
    model = ModelConfig(30, 8, 2, 12, 1, 1, norm="pre")
    config = dataclasses.replace(
        PRESETS["multi30k-quick"], model=model, warmup_steps=2, decay_steps=5, precision="bf16"
    )
    params, optimizer = transformer.init(pf.random.key(0), model), training.make_optimizer(config)
    state, theirs = optimizer.init(params), pf.tree.flatten(pf.tree.map(torch.clone, params))
    matrices = [x for path, x in theirs.items() if x.ndim == 2 and path != "embedding"]
    groups = [
        {"params": [theirs["embedding"]], "weight_decay": config.weight_decay},
        {"params": [x for x in theirs.values() if x.ndim == 1], "weight_decay": 0},
    ]
    muon = torch.optim.Muon(
        matrices, weight_decay=config.weight_decay, ns_steps=4, adjust_lr_fn="match_rms_adamw"
    )
    adam, generator = torch.optim.AdamW(groups, betas=(0.9, 0.98), eps=1e-9), torch.Generator().manual_seed(0)
    for share in [1 / 2, 1, 1, 2 / 3, 1 / 3] * 2:
        grads = pf.tree.map(lambda x: torch.randn(x.shape, generator=generator), params)
        updates, state = optimizer.update(grads, state, params)
        params = pf.optim.apply_updates(params, updates)
        for path, grad in pf.tree.flatten(grads).items():
            theirs[path].grad = grad
        for one in (muon, adam):
            for group in one.param_groups:
                group["lr"] = share * config.learning_rate
            one.step()
    assert_close(params, theirs, 1e-4)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"r_drop": 5, "dropout": 0}, "needs a dropout above 0"),
        ({"r_drop": float("inf")}, "r_drop must be at least 0 and finite"),
        ({"r_drop": "5"}, "r_drop must be a number"),
        ({"softmax_samples": 300.5}, "softmax_samples must be a whole number"),
        ({"softmax_samples": 0}, "softmax_samples must be at least 1, not 0"),
    ],
)
def test_a_bad_setting_is_named(settings, message):
    with pytest.raises(PurefitError, match=message):
        changed(PRESETS["multi30k"], **settings)


def test_a_small_device_gives_the_same_update():
    model = ModelConfig(300, 16, 2, 16, 1, 1, dropout=0.0)
    whole = dataclasses.replace(
        PRESETS["multi30k-quick"], model=model, max_length=12, batch_tokens=200, precision="fp32"
    )
    sizes = pf.random.permutation(pf.random.key(0), 120).reshape(60, 2) % 9 + 1
    pairs = [(list(range(3, 3 + source)), list(range(9, 9 + target))) for source, target in sizes.tolist()]
    layout, results = packing.pack(sizes.numpy() + 1, (12, 12)), []
    for config in (whole, dataclasses.replace(whole, micro_batch_tokens=40)):
        batches = packing.batches(
            pairs, layout, config.batch_tokens, config.micro_batch_tokens, seed=0
        ).batches
        state = pf.tree.cast(training.first_state(config), torch.float64)
        results.append(list(pf.train(training.make_step(config), state, batches, 3))[-1])
    assert_close(*results, 1e-8)
