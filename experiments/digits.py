"""Compose a step, train it compiled on handwritten digits, and resume it to the same bits."""

import tempfile
from pathlib import Path

import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import purefit as pf

STEPS = 1000

images, labels = load_digits(return_X_y=True)
x, held_out_x, y, held_out_y = train_test_split(
    torch.tensor(images / 16, dtype=torch.float32), torch.tensor(labels), test_size=0.25, random_state=0
)


def classify(params, x, key=None):
    hidden = pf.nn.linear(params["hidden"], x).relu()
    return pf.nn.linear(params["output"], hidden if key is None else pf.random.dropout(key, hidden, 0.2))


def loss_fn(params, buffers, batch, key):
    x, y = batch
    return pf.losses.cross_entropy(classify(params, x, key), y)


keys = pf.random.split(pf.random.key(0))
params = {"hidden": pf.nn.init_linear(keys[0], 64, 128), "output": pf.nn.init_linear(keys[1], 128, 10)}
optimizer = pf.optim.chain(pf.optim.clip_by_global_norm(1.0), pf.optim.adamw(pf.optim.warmup(3e-3, 50)))
first_state = pf.init_state(params, optimizer, seed=0)
train_step = pf.jit(pf.make_train_step(pf.gradient(loss_fn), optimizer))
batches = pf.data.batches((x, y), batch_size=64, seed=0, drop_last=True)


def run(run_dir, steps=STEPS):
    """Train until step `steps`, from the newest checkpoint in `run_dir` if there is one."""
    for state, logs in pf.train(train_step, first_state, batches, steps, run_dir, save_every=250):
        if state.step % 250 == 0:
            print(f"  step {int(state.step):4}  loss {logs['loss']:.4f}")
    return state


with tempfile.TemporaryDirectory() as folder:
    print("Compiling the step, then training:")
    whole = run(Path(folder, "whole"))

    print("Stopping at step 500 in another folder, and resuming from its checkpoint:")
    run(Path(folder, "resumed"), 500)
    resumed = run(Path(folder, "resumed"))

accuracy = (classify(whole.params, held_out_x).argmax(-1) == held_out_y).float().mean()
identical = all(pf.tree.leaves(pf.tree.map(torch.equal, whole.params, resumed.params)))
print(f"held-out accuracy: {accuracy:.1%}")
print(f"resumed weights identical: {identical}")
raise SystemExit(0 if identical and accuracy >= 0.95 else 1)
