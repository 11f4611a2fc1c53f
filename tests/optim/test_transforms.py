"""Every optimizer is one graph, vmaps, and keeps the signature of its state."""

import pytest
import torch

import purefit as pf
from purefit import optim
from tests.helpers import assert_close

OPTIMIZERS = {
    "amsgrad": optim.adamw(amsgrad=True),
    "adamax": optim.adamax(),
    "debiased": optim.chain(optim.sgd(), optim.moving_average(0.9, debias=True)),
    "nadam": optim.nadam(),
    "radam": optim.radam(betas=(0.9, 0.9)),
    "rmsprop": optim.rmsprop(momentum=0.5, centered=True),
    "adagrad": optim.adagrad(lr_decay=0.1),
    "adadelta": optim.adadelta(),
    "muon": optim.muon(ns_steps=2),
    "lion": optim.lion(),
    "clipped ascent": optim.chain(optim.negate(), optim.clip_by_value(0.5), optim.sgd()),
}


def matrix(seed, dtype=torch.float64):
    return {"w": torch.randn(4, 3, generator=torch.Generator().manual_seed(seed)).to(dtype)}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_one_graph_and_vmap(name):
    optimizer = OPTIMIZERS[name]
    jitted, mapped = pf.jit(optimizer.update, backend="eager"), torch.func.vmap(optimizer.update)
    params = [matrix(0), matrix(1)]
    states = [optim.scale_learning_rates(optimizer.init(params[0]), factor) for factor in (1, 2)]
    for step in range(7):
        calls = [(matrix(2 * step + run), states[run], params[run]) for run in range(2)]
        expected = [optimizer.update(*call) for call in calls]
        assert_close(jitted(*calls[0]), expected[0])
        # vmap splits addmm, and so rounds Muon's bf16 more often.
        assert_close(
            mapped(*pf.tree.stack(calls)), pf.tree.stack(expected), 2e-4 if name == "muon" else 1e-12
        )
        states = [state for _, state in expected]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_the_state_keeps_its_signature(name, dtype):
    def signature(state):
        return pf.tree.map(lambda leaf: f"{leaf.dtype} {leaf.shape} {leaf.stride()}", state)

    params, transposed = matrix(0, dtype), {"w": matrix(1, dtype)["w"].T.contiguous().T}
    state = OPTIMIZERS[name].init(params)
    assert signature(OPTIMIZERS[name].update(transposed, state, params)[1]) == signature(state)


@pytest.mark.parametrize("decay", [0.0, 0.5, 0.999])
def test_a_debiased_average_is_the_normalised_sum(decay):
    optimizer, params = optim.moving_average(decay, debias=True), torch.tensor(100.0, dtype=torch.float64)
    state, seen = optimizer.init(params), []
    for update in torch.arange(6.0, dtype=torch.float64):
        _, state = optimizer.update(update, state, params)
        seen.append(params := params + update)
        weights = decay ** torch.arange(len(seen), dtype=torch.float64).flip(0)
        assert_close(optim.averaged_params(state), weights @ torch.stack(seen) / weights.sum())
