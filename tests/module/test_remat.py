import pytest
import torch
from torch import nn

import purefit as pf
from tests.helpers import assert_close, examples, mlp_params, noisy_error
from tests.module.common import KEY, Net, build, normal, training, untouched

X, Y = normal(6, 3), normal(6, 3, seed=1)
RUNS = {"eager": lambda fn: fn, "jit": lambda fn: pf.jit(fn, backend="eager")}


def blocks(wrap):
    def forward(self, x):
        for block in self.blocks:
            x = x + self.drop(wrap(block)(x))
        return x

    def block():
        return nn.Sequential(
            nn.Linear(3, 5), nn.BatchNorm1d(5), nn.Dropout(), nn.AlphaDropout(), nn.Linear(5, 3)
        )

    return build(lambda: Net(forward, blocks=nn.ModuleList([block(), block()]), drop=nn.Dropout()))


@pytest.mark.parametrize("run", RUNS)
@pytest.mark.parametrize("wrap", [pf.remat, lambda block: pf.remat(pf.remat(block))], ids=["once", "nested"])
def test_in_a_module_it_changes_no_mask_statistic_or_gradient(run, wrap):
    (step, state), (plain, _) = training(net := blocks(wrap)), training(blocks(lambda block: block))
    with untouched(net, state):
        assert_close(RUNS[run](step)(state, (X, Y)), plain(state, (X, Y)))


@pytest.mark.parametrize("run", RUNS)
def test_around_a_whole_loss_function_it_changes_nothing(run):
    model = pf.from_module(blocks(lambda block: block))
    for loss_fn, *arguments in [
        (noisy_error, mlp_params(), {}, examples(5), KEY),
        (pf.supervised(model, "mse"), model.params, model.buffers, (X, Y), KEY),
    ]:
        assert_close(RUNS[run](pf.gradient(pf.remat(loss_fn)))(*arguments), pf.gradient(loss_fn)(*arguments))


def test_the_program_computes_it_again_and_vmap_gives_the_same():
    arguments = mlp_params(), {}, examples(5)
    plain, again = pf.gradient(noisy_error), pf.gradient(pf.remat(noisy_error))
    counts = [pf.trace(fn, *arguments, KEY).operations.count("aten.tanh.default") for fn in (plain, again)]
    assert counts == [1, 2]
    mapped = torch.func.vmap(lambda key: again(*arguments, key)[0])(KEY[None])
    assert_close(mapped, pf.tree.stack([plain(*arguments, KEY)[0]]))
