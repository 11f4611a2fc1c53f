"""Many seeds of a small MLP as one sweep, beside the same runs compiled and taken in turn.

A call advances every seed by one step of Adam, each on a batch of its own. The runs in turn share one
compiled step, and each takes all its steps before the next begins, so that its state stays in the cache.
"""

import rich
import torch
import tyro

import purefit as pf


def main(
    seeds: int = 32, width: int = 64, batch_size: int = 32, seconds: float = 2.0, threads: int | None = None
):
    """Print the time of one step of all seeds.

    Args:
        seeds: The members of the sweep.
        width: The MLP has 20 inputs, so many hidden units, and 5 classes.
        batch_size: Examples for each member.
        seconds: About how long each variant is timed for.
        threads: By default, torch's choice.
    """
    torch.set_num_threads(threads or torch.get_num_threads())
    device = "cuda" if torch.cuda.is_available() else "cpu"

    def make_params(seed):
        keys = pf.random.split(pf.random.key(seed, device))
        return [pf.nn.init_linear(keys[0], 20, width), pf.nn.init_linear(keys[1], width, 5)]

    def loss_fn(params, buffers, batch, key):
        hidden = pf.nn.linear(params[0], batch[0]).relu()
        return pf.losses.cross_entropy(pf.nn.linear(params[1], hidden), batch[1])

    optimizer = pf.optim.adam()
    step = pf.make_train_step(pf.gradient(loss_fn), optimizer)
    states = pf.sweep.init(make_params, optimizer, seed=range(seeds))
    x = pf.random.normal(pf.random.key(-1, device), (seeds, batch_size, 20))
    batches = x, x[..., :5].argmax(-1)
    each = [pf.sweep.member(batches, index) for index in range(seeds)]
    single, swept = pf.jit(step), pf.jit(pf.sweep.vmap(step, separate=True))

    def in_turn(state):
        for batch in each:
            state, _ = single(state, batch)
        return state

    variants = {
        f"{seeds} compiled runs in turn": pf.benchmarking.carrying(in_turn, pf.sweep.member(states, 0)),
        "one compiled sweep": pf.benchmarking.carrying(swept, states, batches),
    }
    result = pf.benchmark(variants, seconds=seconds, profile=False)
    alone = pf.sweep.stack([single(pf.sweep.member(states, i), batch)[0] for i, batch in enumerate(each)])
    torch.testing.assert_close(swept(states, batches)[0].opt_state, alone.opt_state)
    print(f"MLP 20-{width}-5, batch {batch_size}, {device}, {torch.get_num_threads()} threads")
    rich.print(result)


if __name__ == "__main__":
    tyro.cli(main)
