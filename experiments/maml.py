"""Two gradients through training, on handwritten digits: MAML, and a validation loss's by the learning rate.

MAML (Finn, Abbeel and Levine, 2017) learns first weights from which one step solves a new task. Here a task
is to tell 5 random digits apart, under new labels, from one image of each. Test tasks have unseen images of
the same ten digits.
"""

from pathlib import Path

import torch
import tyro
from matplotlib.figure import Figure
from sklearn.datasets import load_digits

import purefit as pf

WAYS, QUERIES, TASKS, META_STEPS, INNER_RATE = 5, 4, 16, 2000, 0.5
UNROLLED_STEPS, RATE_UPDATES = 20, 25

images, labels = load_digits(return_X_y=True)
x, y = torch.tensor(images / 16, dtype=torch.float32), torch.tensor(labels)
x = x - x.mean()
by_digit = torch.stack([x[y == digit][:170] for digit in range(10)])  # [digits, images, pixels]
train_images, test_images = by_digit[:, :120], by_digit[:, 120:]


def make_params(classes):
    keys = pf.random.split(pf.random.key(0))
    return {"hidden": pf.nn.init_linear(keys[0], 64, 64), "output": pf.nn.init_linear(keys[1], 64, classes)}


def loss_fn(params, buffers, batch, key):
    logits = pf.nn.linear(params["output"], pf.nn.linear(params["hidden"], batch[0]).relu())
    loss = pf.losses.cross_entropy(logits, batch[1])
    return pf.Loss(loss.total, loss.weight, metrics={"accuracy": (logits.argmax(-1) == batch[1]).sum()})


def labelled(images):
    """`[classes, images, pixels]` as a batch."""
    return images.flatten(0, 1), torch.arange(len(images)).repeat_interleave(images.shape[1])


def draw_tasks(images, seed, count):
    """Each task's support and query batches, stacked."""

    def draw(key):
        keys = pf.random.split(key)
        digits = pf.random.permutation(keys[0], 10)[:WAYS]
        chosen = images[digits[:, None], pf.random.permutation(keys[1], images.shape[1])[: 1 + QUERIES]]
        return labelled(chosen[:, :1]), labelled(chosen[:, 1:])

    return pf.tree.vmap(draw, pf.random.split(pf.random.key(seed), count))


def maml(axes):
    inner, outer = pf.optim.sgd(INNER_RATE), pf.optim.adam(pf.optim.cosine(0.01, META_STEPS))
    adapt, blank = pf.make_train_step(pf.gradient(loss_fn), inner), pf.init_state(make_params(WAYS), inner)

    def meta_loss(params, buffers, tasks, key):
        def after_adapting(support, query):
            adapted, _ = adapt(blank.replace(params=params), support)
            return loss_fn(adapted.params, buffers, query, key)

        return pf.tree.map(torch.sum, pf.tree.vmap(after_adapting, *tasks))

    meta_step = pf.jit(pf.make_train_step(pf.gradient(meta_loss), outer))
    first, test_tasks = pf.init_state(make_params(WAYS), outer), draw_tasks(test_images, -1, 300)

    def test(state):
        return float(meta_loss(state.params, {}, test_tasks, state.key).metric_values()["accuracy"])

    scores = {0: test(first)}
    tasks = pf.data.Batches(lambda _, number: draw_tasks(train_images, number, TASKS), META_STEPS)
    for state, _ in pf.train(meta_step, first, tasks, META_STEPS):
        if state.step % 100 == 0:
            scores[int(state.step)] = test(state)
    print(f"{WAYS}-way 1-shot accuracy after one step: {scores[0]:.1%} from random weights,", end=" ")
    print(f"{scores[META_STEPS]:.1%} from MAML's")
    axes.plot(scores.keys(), scores.values(), marker=".")
    axes.set(xlabel="meta-steps", ylabel="test tasks' accuracy after one step", title="MAML")


def learn_the_rate(axes):
    optimizer = pf.optim.adam()
    train_step = pf.make_train_step(pf.gradient(loss_fn), optimizer)
    first = pf.init_state(pf.tree.cast(make_params(10), torch.float64), optimizer)
    batches, valid = pf.data.batches(labelled(train_images.double()), 60), labelled(test_images.double())

    def valid_loss(log_rate):
        state = first.replace(
            opt_state=pf.optim.with_hyperparameters(first.opt_state, learning_rate=10**log_rate)
        )
        for number in range(UNROLLED_STEPS):
            state, _ = train_step(state, batches[number])
        return loss_fn(state.params, {}, valid, state.key).value

    log_rate, path = torch.tensor(-3.5, dtype=torch.float64), []
    difference = (valid_loss(log_rate + 1e-7) - valid_loss(log_rate - 1e-7)) / 2e-7
    slope = torch.func.grad(valid_loss)(log_rate)
    print(f"d(validation loss) / d(log10 rate): {slope:.6f}, by finite differences {difference:.6f}")
    for _ in range(RATE_UPDATES):
        slope, loss = torch.func.grad_and_value(valid_loss)(log_rate)
        path.append((float(10**log_rate), float(loss)))
        log_rate = log_rate - 0.2 * slope.clamp(-1, 1)

    grid = torch.linspace(-4, -0.5, 36, dtype=torch.float64)
    losses = torch.func.vmap(valid_loss)(grid)
    print("descent: from rate {:.2g} (loss {:.3f}) to {:.2g} (loss {:.3f})".format(*path[0], *path[-1]))
    print(f"the best on a grid: {10 ** grid[losses.argmin()]:.2g} (loss {losses.min():.3f})")
    axes.plot(10**grid, losses, color="gray", label="grid")
    axes.plot(*zip(*path, strict=True), "o", label="gradient descent on the rate")
    axes.set(xlabel="Adam's learning rate", ylabel=f"validation loss after {UNROLLED_STEPS} steps")
    axes.set(xscale="log", title="Learning the learning rate")
    axes.legend()


def main(picture: Path = Path("runs/maml.png")):
    """Run both, print their results, and draw them.

    Args:
        picture: Where to draw.
    """
    figure = Figure(figsize=(10, 4), layout="constrained")
    left, right = figure.subplots(1, 2)
    maml(left)
    learn_the_rate(right)
    picture.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(picture)
    print(f"drew {picture}")


if __name__ == "__main__":
    tyro.cli(main)
