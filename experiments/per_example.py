"""Find wrong labels among handwritten digits by their gradients' norms, then clip each example and add noise.

The second part has the mechanics of DP-SGD, and no guarantee of privacy.
"""

from pathlib import Path

import torch
import tyro
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from torch import nn

import purefit as pf

WRONG, STEPS, MAX_NORM, MULTIPLIERS = 130, 400, 1.0, [0.0, 0.5, 1.0, 2.0, 4.0]


def main(picture: Path = Path("runs/per-example.png")):
    """Train, print what the norms find and what noise costs, and draw both.

    Args:
        picture: Where to draw.
    """
    images, labels = load_digits(return_X_y=True)
    keys = pf.random.split(pf.random.key(0), 3)
    order = pf.random.permutation(keys[0], len(images))
    x, test_x = torch.tensor(images / 16, dtype=torch.float32)[order].tensor_split([1300])
    y, test_y = torch.tensor(labels)[order].tensor_split([1300])
    y[:WRONG] = (y[:WRONG] + pf.random.uniform(keys[1], WRONG, 1, 10).long()) % 10  # any other label

    torch.manual_seed(0)
    model = pf.from_module(nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10)))
    loss_fn, optimizer = pf.supervised(model, "cross_entropy"), pf.optim.adam(pf.optim.cosine(0.02, STEPS))
    batches = pf.data.batches((x, y), batch_size=100, seed=0)

    def accuracy(params):
        logits = pf.predict(model.replace(params=params), test_x, batch_size=512)
        return (logits.argmax(-1) == test_y.numpy()).mean()

    # 1. After ordinary training, the examples that still pull hardest are those with wrong labels.
    train_step = pf.make_train_step(pf.gradient(loss_fn), optimizer)
    *_, (plain, _) = pf.train(train_step, pf.init_state(model.params, optimizer), batches, STEPS)
    norms, _ = pf.per_example.norms(loss_fn, chunk_size=256)(plain.params, plain.buffers, (x, y), keys[2])
    found = int((norms.topk(WRONG).indices < WRONG).sum())
    print(f"{found} of the {WRONG} largest norms among {len(x):,} belong to the {WRONG} wrong labels")
    print(f"test accuracy without clipping: {accuracy(plain.params):.1%}")

    # 2. Clipping bounds that pull. The noise's scale is a buffer, so one sweep trains at every level.
    clipped = pf.per_example.clipped(loss_fn, MAX_NORM)
    grad_fn = pf.per_example.add_noise(clipped, lambda buffers: buffers["multiplier"] * MAX_NORM)
    step = pf.sweep.vmap(pf.make_train_step(grad_fn, optimizer))  # too short a run to pay for pf.jit
    first = [pf.init_state(model.params, optimizer, buffers={"multiplier": level}) for level in MULTIPLIERS]
    *_, (states, _) = pf.train(step, pf.sweep.stack(first), batches, STEPS)
    scores = [accuracy(pf.sweep.member(states.params, index)) for index in range(len(MULTIPLIERS))]
    for level, score in zip(MULTIPLIERS, scores, strict=True):
        print(f"clipped at {MAX_NORM}, noise multiplier {level}: {score:.1%}")

    figure = Figure(figsize=(10, 4), layout="constrained")
    left, right = figure.subplots(1, 2)
    left.hist([norms[WRONG:], norms[:WRONG]], 30, label=["true label", "wrong label"], log=True)
    left.set(xlabel="norm of the example's gradient", ylabel="training examples")
    left.legend()
    right.plot(MULTIPLIERS, scores, marker="o", label=f"each example clipped at {MAX_NORM}")
    right.axhline(accuracy(plain.params), color="gray", linestyle="--", label="no clipping, no noise")
    right.set(xlabel="noise multiplier", ylabel="test accuracy")
    right.legend()
    picture.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(picture)
    print(f"drew {picture}")


if __name__ == "__main__":
    tyro.cli(main)
