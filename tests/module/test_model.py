import copy
import re
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional

import purefit as pf
from tests.helpers import assert_close, assert_identical, examples, fold, mlp_params
from tests.module.common import KEY, build, normal, training, values

X, Y = normal(6, 3), normal(6, 3, seed=1)


def blocks():
    return nn.Sequential(
        *(nn.Sequential(nn.Linear(3, 3, False), nn.BatchNorm1d(3), nn.Tanh()) for _ in range(3))
    )


def test_freezing_equals_an_ordinary_loop_with_those_layers_fixed():
    net = build(blocks)
    net(X + 1)
    model = pf.freeze(pf.freeze(pf.from_module(net), "0"), ["1.1"])
    optimizer = pf.optim.adamw(0.01, weight_decay=0.1)
    state = pf.init_state(model.params, optimizer, buffers=model.buffers)
    step = pf.make_train_step(pf.gradient(pf.supervised(model, "mse")), optimizer)
    assert not any(re.search(r"0\.0\.weight|[01]\.1\.", path) for path in pf.tree.flatten(state.opt_state))

    twin = copy.deepcopy(net)
    for layer in twin[0], twin[1][1]:
        layer.requires_grad_(False).eval()
    ordinary = torch.optim.AdamW(twin.parameters(), 0.01, weight_decay=0.1)
    for _ in range(3):
        ordinary.zero_grad()
        functional.mse_loss(twin(X), Y).backward()
        ordinary.step()
    for run in step, pf.jit(step, backend="eager"):
        trained = values(net, fold(run, state, [(X, Y)] * 3))
        assert_close(trained, dict(twin.state_dict()), 1e-8)
        assert_identical(trained["0.0.weight"], net[0][0].weight.detach())


def test_freezing_a_hand_made_model():
    def apply(params, buffers, key, x, *, train):
        hidden = pf.nn.linear(params["hidden"], x).tanh()
        return pf.nn.linear(params["output"], hidden)[:, 0], {"n": pf.tree.map(lambda n: n + 1, buffers["n"])}

    model = pf.Model(mlp_params(), {"n": {"held": torch.tensor(0), "free": torch.tensor(0)}}, apply)
    frozen = pf.freeze(pf.freeze(model, ["hidden.weight", "n.held"]), "*.bias")
    assert list(pf.tree.flatten(frozen.params)) == ["output.weight"]
    assert_identical(pf.state_dict(frozen), pf.state_dict(model))
    (step, state), (whole_step, whole) = training(frozen), training(model)
    expected = whole_step(whole, examples(4))[0].params["output"]["weight"]
    for run in step, pf.jit(step, backend="eager"):
        new, _ = run(state, examples(4))
        assert_close(new.params, {"output": {"weight": expected}})
        assert_identical(
            new.buffers, {**state.buffers, "n": {"held": torch.tensor(0), "free": torch.tensor(1)}}
        )


def test_a_mistyped_pattern_is_refused():
    with pytest.raises(ValueError, match="no path matches 'encodr'"):
        pf.freeze(pf.from_module(blocks()), "encodr")


@pytest.mark.parametrize(("axis", "shape"), [(1, (3, 1)), (-1, (3,))])
def test_normalize_input_takes_integer_images(axis, shape):
    net, images = build(lambda: nn.Conv1d(3, 2, 1)), torch.arange(18, dtype=torch.uint8).reshape(2, 3, 3)
    mean, std = torch.tensor([1.0, 2.0, 3.0]), [2.0, 4.0, 8.0]
    model = pf.normalize_input(pf.from_module(net), mean, std, axis)
    expected = net((images.double() - mean.reshape(shape)) / torch.tensor(std).reshape(shape)).detach()
    for apply in model.apply, pf.jit(model.apply, backend="eager"):
        assert_close(apply(model.params, model.buffers, KEY, images, train=False)[0], expected)


def test_normalize_input_and_freeze_commute():
    model = pf.from_module(build(blocks))
    inner, state = training(pf.freeze(pf.normalize_input(model, 1.0, 2.0), "0"))
    outer, _ = training(pf.normalize_input(pf.freeze(model, "0"), 1.0, 2.0))
    plain, _ = training(pf.freeze(model, "0"))
    assert_close([inner(state, (X, Y)), outer(state, (X, Y))], [plain(state, ((X - 1) / 2, Y))] * 2)


def test_normalize_input_names_what_does_not_fit():
    model = pf.from_module(build(blocks))
    with pytest.raises(ValueError, match="std must be above zero"):
        pf.normalize_input(model, 0.0, [1.0, 0.0])
    with pytest.raises(ValueError, match=r"2 means or deviations for axis 1 of \[6, 3\]"):
        pf.normalize_input(model, [0.0, 1.0], 1.0).apply(model.params, model.buffers, KEY, X, train=False)


def test_the_examples_of_the_manual_run(tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs" / "modules.md").read_text(encoding="utf-8")
    blocks = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    assert blocks
    monkeypatch.chdir(tmp_path)
    exec("\n".join(blocks), {})
