import random

import numpy as np
import pytest
import torch
from torch import distributions, nn
from torch.nn import functional

import purefit as pf
from tests.helpers import assert_close, assert_identical
from tests.module.common import KEY, Net, build, eager_warnings, normal, training, untouched

X = normal(4, 6, 4)


def attention(need_weights):
    layer = nn.MultiheadAttention(4, 2, dropout=0.25, batch_first=True)
    return Net(lambda self, x: self.layer(x, x, x, need_weights=need_weights)[0], layer=layer)


def of(function):
    return lambda: Net(lambda self, x: function(x))


ROUTED = {
    "dropout": of(lambda x: functional.dropout(x, 0.25)),
    "dropout_in_place": of(lambda x: functional.dropout(x.clone(), 0.25, inplace=True)),
    "dropout1d": lambda: nn.Dropout1d(0.25),
    "dropout2d": lambda: nn.Sequential(nn.Unflatten(2, (2, 2)), nn.Dropout2d(0.25), nn.Flatten(2)),
    "attention": lambda: attention(False),
    "attention_with_weights": lambda: attention(True),
    "sdpa": of(lambda x: functional.scaled_dot_product_attention(x, x, x, dropout_p=0.25, is_causal=True)),
    "sdpa_masked": of(lambda x: functional.scaled_dot_product_attention(x, x, x, X[0, :, :1] > 0, 0.25)),
    "randn_like": of(lambda x: x + torch.randn_like(x)),
    "rand": of(lambda x: x + torch.rand(4, 6, 4) + torch.randn((6, 4), dtype=x.dtype)),
    "bernoulli": of(lambda x: torch.bernoulli(x.sigmoid()) + torch.empty_like(x).bernoulli_(0.3)),
    "uniform_": of(lambda x: x + x.new_empty(x.shape).uniform_(-1, 3)),
    "randperm": of(lambda x: x[:, torch.randperm(6)]),
    "rsample": of(lambda x: distributions.Normal(x, 2.0, validate_args=False).rsample()),
    "init": of(lambda x: x + nn.init.normal_(torch.empty(4), 1) * nn.init.uniform_(torch.empty(4), b=2)),
    "gumbel_softmax": of(functional.gumbel_softmax),
}
UNROUTED = {
    "alpha_dropout": lambda: nn.AlphaDropout(0.25),
    "multinomial": of(lambda x: x[:, torch.multinomial(torch.ones(6), 6, True)]),
    "randint": of(lambda x: x + torch.randint(9, x.shape)),
    "aten": of(lambda x: x + torch.ops.aten.rand.default(x.shape)),
    "normal": of(lambda x: x + torch.normal(x.detach(), 1.0)),
    "gamma": of(lambda x: distributions.Gamma(x.exp(), 1.0, validate_args=False).rsample()),
    "lstm": lambda: Net(lambda self, x: self.cell(x)[0], cell=nn.LSTM(4, 4, 2, dropout=0.5)),
    "python": of(lambda x: x * random.random()),
    "python_choice": of(lambda x: x * random.choice(range(1000))),
    "python_gauss": of(lambda x: x * random.gauss(0, 1)),
    "python_sample": of(lambda x: x[:, random.sample([0, 1, 2, 3, 4, 5], 6)]),
    "numpy": of(lambda x: x * torch.from_numpy(np.random.rand(4))),
}


def drawing(net):
    model = pf.from_module(net)
    # As in a vmapped step, what the module writes to in place differs from member to member.
    return lambda key: model.apply(model.params, model.buffers, key, X + 0 * key, train=True)[0]


@pytest.mark.parametrize("name", ROUTED)
def test_a_routed_draw_is_the_same_eager_compiled_and_vmapped(name):
    net, keys = build(ROUTED[name]), pf.random.split(KEY)
    draw = drawing(net)
    with untouched(net):
        expected = torch.stack([draw(key) for key in keys])
        jitted = pf.jit(draw, backend="eager")
        assert_close(torch.stack([jitted(key.clone()) for key in keys]), expected)
        assert_close(torch.func.vmap(draw)(keys), expected)
    assert not torch.equal(*expected)


@pytest.mark.parametrize("name", ROUTED)
def test_a_routed_draw_has_the_mean_and_spread_of_torchs(name):
    net, count = build(ROUTED[name]), 500
    ours = torch.func.vmap(drawing(net))(pf.random.split(KEY, count))
    theirs = torch.stack([net(X).detach() for _ in range(count)])
    for power in 1, 2:
        error = ((ours**power).var(0) / count + (theirs**power).var(0) / count).sqrt()
        assert ((ours**power - theirs**power).mean(0).abs() <= 5 * error + 1e-12).all()


def test_dropout2d_drops_whole_channels():
    kept = drawing(build(ROUTED["dropout2d"]))(KEY) != 0
    assert torch.equal(kept.all(2), kept.any(2)) and not kept.all()


@pytest.mark.parametrize("name", UNROUTED)
def test_any_other_draw_follows_the_key_and_only_torchs_are_compiled(name):
    net = build(lambda: nn.Sequential(nn.Linear(4, 4), UNROUTED[name]()))
    step, state = training(net)
    with untouched(net):
        expected, _ = step(state, (X, X))
        other, _ = step(state.replace(key=expected.key), (X, X))
    assert not torch.equal(other.params["0.weight"], expected.params["0.weight"])
    torch.manual_seed(1), random.seed(1), np.random.seed(1)
    jitted = pf.jit(step, backend="eager")
    with untouched(net), eager_warnings() as told:
        for _ in range(2):
            assert_close(jitted(state, (X, X))[0], expected)
    assert len(told) == name.startswith(("python", "numpy"))


@pytest.mark.parametrize("name", ["multinomial", "python", "numpy"])
def test_vmap_refuses_a_draw_that_cannot_follow_its_keys(name):
    with pytest.raises(RuntimeError, match="vmap"):
        torch.func.vmap(drawing(UNROUTED[name]()))(pf.random.split(KEY))


@pytest.mark.parametrize("kind", [nn.Dropout, nn.AlphaDropout])
def test_each_step_micro_batch_and_layer_has_a_new_mask(kind):
    net, masks = build(lambda: nn.Sequential(nn.Linear(4, 4), kind(0.5), kind(0.5))), []
    for layer in net[1:]:
        layer.register_forward_pre_hook(lambda layer, inputs: inputs[0] * 0 + 1)
        layer.register_forward_hook(lambda layer, x, y: masks.append(str((y > 0).tolist())))
    step, first = training(net, accumulate=True)
    second, _ = step(first, [(X, X)] * 2)
    step(second, [(X, X)] * 2)
    assert len(set(masks)) == len(masks) == 8
    assert_identical(step(first, [(X, X)] * 2)[0], second)
    assert masks[8:] == masks[:4]
