"""32 seeds of the small MLP as one sweep, beside the same runs in turn and beside `jax.vmap`.

Each member takes steps of Adam on batches of its own, one call a step. A unit of work is a step of all.
"""

import functools

import numpy as np
import torch

import purefit as pf
from benchmarks.peers.turns import Contestant

SEEDS, STEPS = 32, 200
X = np.random.default_rng(0).standard_normal((SEEDS, 32, 20), np.float32)
Y = X[..., :5].argmax(-1)


def make_params(seed):
    keys = pf.random.split(pf.random.key(seed))
    return [pf.nn.init_linear(keys[0], 20, 64), pf.nn.init_linear(keys[1], 64, 5)]


def loss_fn(params, buffers, batch, key):
    hidden = pf.nn.linear(params[0], batch[0]).relu()
    return pf.losses.cross_entropy(pf.nn.linear(params[1], hidden), batch[1])


def start():
    optimizer = pf.optim.adam()
    states = pf.sweep.init(make_params, optimizer, seed=range(SEEDS))
    return pf.make_train_step(pf.gradient(loss_fn), optimizer), states, (torch.tensor(X), torch.tensor(Y))


def as_sweep(pause):
    step, states, batches = start()
    swept = pf.jit(pf.sweep.vmap(step, separate=True))
    while True:
        for _ in range(STEPS):
            states, logs = swept(states, batches)
        pause(STEPS, logs["loss"].mean())


def in_turn(pause):
    """The runs share one compiled step. Each takes a turn's steps at once, with its state in the cache."""
    step, states, batches = start()
    step, runs = pf.jit(step), [list(pf.sweep.member((states, batches), index)) for index in range(SEEDS)]
    while True:
        total = 0
        for run in runs:
            for _ in range(STEPS):
                run[0], logs = step(*run)
            total += logs["loss"]
        pause(STEPS, total / SEEDS)


def by_jax(pause):
    import jax
    import optax

    def mean_loss(params, x, y):
        hidden = jax.nn.relu(x @ params[0]["weight"].T + params[0]["bias"])
        scores = hidden @ params[1]["weight"].T + params[1]["bias"]
        return optax.softmax_cross_entropy_with_integer_labels(scores, y).mean()

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    @jax.vmap
    def step(params, opt_state, x, y):
        loss, grads = jax.value_and_grad(mean_loss)(params, x, y)
        updates, opt_state = optimizer.update(grads, opt_state)
        return optax.apply_updates(params, updates), opt_state, loss

    optimizer, params = optax.adam(1e-3), pf.tree.map(lambda x: jax.numpy.array(x.numpy()), start()[1].params)
    opt_state, batches = jax.vmap(optimizer.init)(params), (jax.numpy.array(X), jax.numpy.array(Y))
    while True:
        for _ in range(STEPS):
            params, opt_state, losses = step(params, opt_state, *batches)
        pause(STEPS, losses.mean())


def contestants() -> list[Contestant]:
    loops = {"purefit": as_sweep, "compiled runs in turn": in_turn, "jax.vmap": by_jax}
    return [Contestant(name, loop, compiles=True) for name, loop in loops.items()]
