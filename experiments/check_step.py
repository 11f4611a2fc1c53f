"""Check an honest step on handwritten digits, then five with mistakes that training would not show."""

import torch
from sklearn.datasets import load_digits
from torch import nn

import purefit as pf

images, labels = load_digits(return_X_y=True)
batch = torch.tensor(images[:64] / 16, dtype=torch.float32), torch.tensor(labels[:64])

# BatchNorm cancels the first bias. Its gradient is pure rounding, which Adam turns into a full-sized update,
# so compiled and eager weights differ widely there. The check must see that this is no fault.
torch.manual_seed(0)
model = pf.from_module(nn.Sequential(nn.Linear(64, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 10)))
optimizer = pf.optim.adam(1e-2)
state = pf.init_state(model.params, optimizer, seed=0, buffers=model.buffers)
honest = pf.make_train_step(pf.gradient(pf.supervised(model, "cross_entropy")), optimizer)


def centres_its_batch_in_place(state, batch):
    x, y = batch
    x -= x.mean(0)
    return honest(state, (x, y))


def adds_noise_without_a_key(state, batch):
    x, y = batch
    noise = 0.1 * torch.randn_like(x)
    return honest(state, (x + noise, y))


def counts_in_python(state, batch):
    inner, logs = honest(state["inner"], batch)
    return {"inner": inner, "examples": state["examples"] + len(batch[1])}, logs


def branches_on_the_data(state, batch):
    x, y = batch
    if x.max() > 1:
        x = x / 16
    return honest(state, (x, y))


def has_a_wrong_fast_path(state, batch):
    x, y = batch
    x = x.square() if torch.compiler.is_compiling() else x.abs()
    return honest(state, (x, y))


print("honest, with Inductor's kernels")
report = pf.check(honest, state, batch)
print(report)

caught = []
for step, first_state, expected in [
    (centres_its_batch_in_place, state, "pure"),
    (adds_noise_without_a_key, state, "repeatable"),
    (counts_in_python, {"inner": state, "examples": 0}, "keeps_form"),
    (branches_on_the_data, state, "one_graph"),
    (has_a_wrong_fast_path, state, "same_compiled"),
]:
    found = pf.check(step, first_state, batch, backend="eager")  # these faults show with no generated code
    print(f"\n{step.__name__.replace('_', ' ')}\n{found}")
    caught.append(bool(getattr(found, expected).faults))

raise SystemExit(0 if report and all(caught) else 1)
