"""Train 7 learning rates x 4 seeds on handwritten digits in one step, and ensemble the best rate's seeds."""

from pathlib import Path

import torch
import tyro
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from torch import nn

import purefit as pf

RATES, SEEDS, STEPS = [0.003, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0], 4, 600


def make_net(seed=None):
    """`pf.sweep.init` has put torch's generator under the seed."""
    return nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Dropout(0.2), nn.Linear(64, 10))


def accuracy(model, data):
    return pf.evaluate(model, "cross_entropy", data, ["accuracy"], batch_size=512)["accuracy"]


def main(run_dir: Path = Path("runs/sweep")):
    """Train, print the accuracies, and draw sweep.png.

    Args:
        run_dir: The same command again resumes from there.
    """
    images, labels = load_digits(return_X_y=True)
    x, y = torch.tensor(images / 16, dtype=torch.float32), torch.tensor(labels)
    order = pf.random.permutation(pf.random.key(0), len(x))
    train, valid, test = ((x[rows], y[rows]) for rows in order.tensor_split([1000, 1400]))

    model, optimizer = pf.from_module(make_net()), pf.optim.sgd(momentum=0.9)
    train_step = pf.make_train_step(pf.gradient(pf.supervised(model, "cross_entropy")), optimizer)
    first = pf.sweep.init(make_net, optimizer, **pf.sweep.grid(learning_rate=RATES, seed=range(SEEDS)))
    batches = pf.data.batches(train, batch_size=50, seed=0)
    with pf.Progress(STEPS, "examples") as progress:
        for states, logs in pf.train(pf.jit(pf.sweep.vmap(train_step)), first, batches, STEPS, run_dir):
            progress.update(int(states.step[0]), logs)

    models = [model.replace(params=pf.sweep.member(states.params, i)) for i in range(pf.sweep.size(states))]
    scores = pf.sweep.summary(torch.tensor([accuracy(one, valid) for one in models]).view(len(RATES), SEEDS))
    for rate, mean, std in zip(RATES, scores.mean, scores.std, strict=True):
        print(f"learning rate {rate:<5}  validation accuracy {mean:.1%} ± {std:.1%}")

    best = int(scores.mean.argmax())
    chosen = range(best * SEEDS, (best + 1) * SEEDS)
    alone = pf.sweep.summary(torch.tensor([accuracy(models[i], test) for i in chosen]))
    together = accuracy(pf.sweep.ensemble(model, pf.sweep.select(states, chosen), "probabilities"), test)
    print(
        f"test accuracy at {RATES[best]}: {alone.mean:.1%} ± {alone.std:.1%}, as an ensemble {together:.1%}"
    )

    losses = pf.sweep.curves(pf.read_history(run_dir), "loss")  # [steps, members]
    by_epoch = pf.sweep.summary(losses.view(-1, batches.per_epoch, len(RATES), SEEDS).mean(1))
    figure = Figure(figsize=(10, 4), layout="constrained")
    left, right = figure.subplots(1, 2)
    epochs = range(1, len(by_epoch.mean) + 1)
    for index, rate in enumerate(RATES):
        left.plot(epochs, by_epoch.mean[:, index], label=rate)
        left.fill_between(epochs, by_epoch.low[:, index], by_epoch.high[:, index], alpha=0.2)
    left.set(xlabel="epoch", ylabel="training loss: mean and range of seeds", yscale="log", ylim=(0.01, 10))
    figure.legend(title="learning rate", loc="outside left upper")
    right.errorbar(RATES, scores.mean, scores.std, marker="o", capsize=3)
    right.set(xlabel="learning rate", ylabel="validation accuracy ± standard deviation", xscale="log")
    figure.savefig(run_dir / "sweep.png")
    print(f"drew {run_dir / 'sweep.png'}")


if __name__ == "__main__":
    tyro.cli(main)
