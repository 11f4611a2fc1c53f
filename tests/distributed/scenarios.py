"""What the ranks do. Most of it also runs in a single process, which gives the expected results."""

import contextlib
import functools
import io
import math
import os
import signal
import sys
import warnings
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from torch import nn
from torch.utils import data

import purefit as pf
from purefit import cli
from purefit.compiler.lowering import Options
from purefit.distributed import buckets
from tests import helpers


def rank():
    return pf.distributed.world().rank


def network(*middle, seed=0):
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        return nn.Sequential(nn.Linear(3, 8), *middle, nn.Tanh(), nn.Linear(8, 4)).double()


def labelled(count):
    """The last example is an outlier."""
    x = helpers.examples(count)[0]
    x[-1] *= 30
    return x, torch.arange(count) * 7 % 11 % 4


def sentences(lengths):
    x, y = labelled(len(lengths) * 5)
    padding = torch.arange(5) >= torch.tensor(lengths)[:, None]
    return x.view(-1, 5, 3), y.view(-1, 5).masked_fill(padding, -100)


# In batches of 4: uneven tokens; only padding on rank 1, on rank 0, on both; and a single row.
LENGTHS = [5, 4, 1, 2, 3, 5, 0, 0, 0, 0, 2, 4, 0, 0, 0, 0, 3]


def token_loss(model):
    def loss_fn(params, buffers, batch, key):
        logits, labels = model.apply(params, buffers, key, batch[0], train=True)[0], batch[1]
        counted = labels != -100
        each = nn.functional.cross_entropy(logits.mT, labels, reduction="none")
        metrics = {"rows": logits.new_tensor(len(labels))}
        return pf.Loss.mean(each.sum() / counted.sum(), counted.sum(), metrics=metrics)  # NaN over padding

    return loss_fn


def by_hand(wrap, micro_batches=None, jit=None, device="cpu", logged=("loss", "weight", "grad_norm")):
    model = pf.from_module(network()).to(pf.distributed.local_device(device))
    optimizer = pf.optim.chain(pf.optim.clip_by_global_norm(0.5), pf.optim.adamw(0.01))
    step = pf.make_train_step(wrap(pf.gradient(token_loss(model))), optimizer)
    step = step if jit is None else pf.jit(step, backend="aot_eager", **jit)
    batches = pf.data.batches(sentences(LENGTHS), 4, shuffle=False)
    state, rows = pf.init_state(model.params, optimizer), []
    for last, logs in pf.train(step, state, batches, 7, micro_batches=micro_batches):
        rows.append({name: logs[name] for name in logged})
        state = last
    return pf.tree.to_device((pf.tree.copy(state.params), rows), "cpu")


def outside(grad_fn):
    return pf.all_reduce(pf.accumulate(grad_fn))


def inside(grad_fn):
    return pf.accumulate(pf.all_reduce(grad_fn))


class Augmented(data.Dataset):
    def __len__(self):
        return 9

    def __getitem__(self, index):
        x, y = labelled(9)
        return x[index] + torch.randn(3, dtype=x.dtype) + np.random.rand(), y[index]


def ready_batches():
    x, y = labelled(8)
    return list(zip(x.split([4, 3, 1]), y.split([4, 3, 1]), strict=True))


def median_margin(targets, scores):
    return np.median(scores[np.arange(len(targets)), targets])


def metrics():
    return ["accuracy", "f1", pf.metrics.over_epoch(median_margin)]


def outcome(run):
    rows = [{name: x for name, x in row.items() if name != "time"} for row in run.history]
    return pf.tree.to_device((pf.distributed.whole(run.model.params), run.model.buffers, rows), "cpu")


def fit(train, net=None, **options):
    options = {"epochs": 2, "valid": ready_batches(), "metrics": metrics(), "progress": False} | options
    optimizer = {"name": "adam", "learning_rate": 0.01}
    return outcome(pf.fit(net or network(), optimizer, "cross_entropy", train, compile=False, **options))


def fit_compiled(compile=True):
    with mock.patch("purefit.fit.compiling.Options", functools.partial(Options, backend="aot_eager")):
        options = {"epochs": 2, "batch_size": 4, "compile": compile, "progress": False}
        run = pf.fit(network(), "adam", "cross_entropy", labelled(5), metrics=["accuracy"], **options)
    assert run.compiled == compile
    return outcome(run)


def evaluate(count):
    from torchmetrics.classification import MulticlassAUROC

    chosen = [*metrics(), MulticlassAUROC(4)]
    return pf.evaluate(network(), "cross_entropy", labelled(count), chosen, batch_size=4)


def evaluate_padding():
    """A share without tokens has no weight in the loss, but its examples count in a mean over examples."""
    size = {"size": lambda logits, labels: logits.abs().mean()}
    return pf.evaluate(network(), pf.losses.cross_entropy, sentences(LENGTHS[:12]), size, batch_size=4)


def predict(device=None):
    x, y = labelled(9)
    loader = data.DataLoader(data.TensorDataset(x, y), batch_sampler=[[8, 2, 5], [0], [7, 1, 3, 6, 4]])
    return {
        "arrays": pf.predict(network(), x, batch_size=4, device=device),
        "stream": pf.predict(network(), iter(x.split(4)), device=device),
        "sampled": pf.predict(network(), loader, has_targets=True, device=device),
        "batches": [tuple(one) for one in pf.predictions(network(), loader, has_targets=True)],
    }


def odd_buffers():
    """A mask of infinities, a value that starts at infinity, and a weight beyond the range of fp16."""

    def loss_fn(params, buffers, x, key):
        new = {"mask": buffers["mask"].clone(), "least": buffers["least"].clamp(max=2.0)}
        new |= {"half": buffers["half"] + 1, "calls": buffers["calls"] + 1, "seen": ~buffers["seen"]}
        return pf.Loss((params * x).sum(), len(x) * 100_000, new)

    buffers = {"mask": torch.tensor([0, -math.inf]), "least": torch.tensor([math.inf, 1.0])}
    buffers |= {"half": torch.ones(2).half(), "calls": torch.tensor(0).short(), "seen": torch.tensor(False)}
    optimizer = pf.optim.sgd(0.1)
    step = pf.make_train_step(pf.all_reduce(pf.gradient(loss_fn)), optimizer)
    state = pf.init_state(torch.tensor(0.0), optimizer, buffers=buffers)
    return list(pf.train(step, state, [torch.ones(3), torch.ones(1), torch.ones(2)]))[-1][0].buffers


def poisoned():
    """The NaN is in rank 1's share alone, and both must skip that update."""
    x, y = labelled(8)
    x[3] = math.nan
    result = fit((x, y), batch_size=4, shuffle=False)
    assert [row["nonfinite"] for row in result[-1]] == [1, 1]
    return result


def small_buckets():
    with mock.patch.object(buckets, "BUCKET_BYTES", 100):
        return by_hand(pf.all_reduce)


def writing():
    """A write to a parameter on all ranks alike, and one to a frozen weight that only rank 1 makes."""

    def clamp(layer, inputs):
        layer.weight.data.clamp_(-0.2, 0.2)
        if pf.distributed.world().rank == 1:
            layer.bias.data.mul_(1)

    net = network()
    first = next(layer for layer in net.modules() if isinstance(layer, nn.Linear))
    first.bias.requires_grad_(False)
    first.register_forward_pre_hook(clamp)
    return fit(labelled(8), net, batch_size=4)


LIKE_ONE_PROCESS = {
    "fit a module that writes to its weights": writing,
    "train": lambda: by_hand(pf.all_reduce, logged=("loss", "weight", "grad_norm", "rows")),
    "train with small buckets": small_buckets,
    "train with all_reduce outside accumulate": lambda: by_hand(outside, 2),
    "train with all_reduce inside accumulate": lambda: by_hand(inside, 2),
    "train with a single row in a longer window": lambda: by_hand(outside, 3),
    "train with odd buffers": odd_buffers,
    "fit 5 examples": lambda: fit(labelled(5), batch_size=4, shuffle=False),
    "fit one example at a time": lambda: fit(labelled(3), batch_size=1),
    "fit with accumulation": lambda: fit(labelled(13), batch_size=3, micro_batches=2),
    "fit a Dataset": lambda: fit(Augmented(), batch_size=4),
    "fit with loader workers": lambda: fit(Augmented(), batch_size=4, epochs=1, loader={"num_workers": 1}),
    "fit with a NaN": poisoned,
    "fit 3 batches": lambda: fit(ready_batches()),
    "fit a generator": lambda: fit((batch for batch in ready_batches()), epochs=1),
    "evaluate 5 examples": lambda: evaluate(5),
    "evaluate 11 examples": lambda: evaluate(11),
    "evaluate with padding": evaluate_padding,
    "predict": predict,
}
# A single process gives their expected results without compiling.
COMPILED = {
    "plain": (lambda: by_hand(pf.all_reduce, jit={}), lambda: by_hand(pf.all_reduce)),
    "outside, donating": (lambda: by_hand(outside, 2, {"donate": True}), lambda: by_hand(outside, 2)),
    "inside": (lambda: by_hand(inside, 2, {}), lambda: by_hand(inside, 2)),
    "fit": (fit_compiled, lambda: fit_compiled(False)),
}
ON_GPUS = {
    "train": lambda device: by_hand(outside, 2, device=device),
    "fit": lambda device: fit(labelled(5), batch_size=4, device=device),
    "sharded": lambda device: fit(labelled(5), batch_size=4, device=device, shard=True),
    "predict": predict,
}


def traffic():
    """The sizes of what one update of three micro-batches sends, for 42 leaves and some frozen ones."""
    net = network(*(nn.Linear(8, 8) for _ in range(20)))
    net[1].requires_grad_(False)
    model = pf.from_module(net)
    grad_fn, sizes = outside(pf.gradient(pf.supervised(model, "cross_entropy"))), {}
    for limit in (buckets.BUCKET_BYTES, 4096):
        with (
            mock.patch.object(buckets, "BUCKET_BYTES", limit),
            mock.patch("torch.distributed.all_reduce", wraps=torch.distributed.all_reduce) as spy,
        ):
            loss = grad_fn(model.params, model.buffers, ready_batches(), pf.random.key(0))[1]
        sizes[limit == 4096] = [call.args[0].numel() for call in spy.call_args_list]
    return pf.tree.count(model.params), sizes[False], sizes[True], loss.weight.untyped_storage().nbytes()


def shares():
    """The rows that the model is given in training, evaluation and prediction."""
    net, rows, (x, y) = network(), [], labelled(8)
    net.register_forward_pre_hook(lambda _, inputs: rows.append(len(inputs[0])))
    fit((x, y), net, batch_size=5, epochs=1, valid=(x, y))
    pf.predict(net, x, batch_size=5)
    return rows


def masks():
    seen = []

    def grad_fn(params, buffers, batch, key):
        seen.append(pf.random.dropout(key, torch.ones(64), 0.5).tolist())
        return params, pf.Loss(params, 1)

    for wrap in (outside, inside):
        wrap(grad_fn)(torch.ones(()), {}, [None, None], pf.random.key(len(seen)))
    return seen


def unseeded():
    net = network(nn.BatchNorm1d(8), nn.Dropout(0.3), seed=rank())
    net[0].requires_grad_(False)
    return fit(labelled(11), net, batch_size=6, micro_batches=2)


def lone_rank():
    """Rank 1 has other weights, and is alone in asking to stop."""

    def stop(event):
        return (
            pf.hooks.Stop() if rank() == 1 and isinstance(event, pf.hooks.EpochEnd) and event.state else None
        )

    *_, rows = fit(labelled(5), epochs=3, hooks=[stop])
    return len(rows), pf.evaluate(network(seed=rank()), "cross_entropy", labelled(5))


def running_mean():
    return fit(labelled(5), network(nn.BatchNorm1d(8)), batch_size=5, epochs=1)[1]["1.running_mean"]


def lengths():
    return [
        pf.data.length([0] * (3 + rank())),
        pf.data.length(iter([0]) if rank() else [0]),
        pf.data.length(pf.data.batches(torch.ones(3), 1) if rank() else [0, 0]),
    ]


def output(folder):
    """Each rank is given a folder of its own, as on machines that share no disk."""
    shown, own = io.StringIO(), folder / f"own-{rank()}"
    with contextlib.redirect_stderr(shown), contextlib.redirect_stdout(shown):
        for epochs in (1, 2):
            result = fit(
                labelled(5), batch_size=4, epochs=epochs, run_dir=own, progress=True, restore_best=True
            )
    return shown.getvalue(), result


def train_with(batches=None, state=None, run_dir=None):
    step, first = helpers.problem()  # which has no all_reduce
    list(pf.train(step, state or first, batches or [helpers.examples(4)], 2, run_dir))


class Unpicklable(Exception):
    def __init__(self, what, where):
        super().__init__(f"{what} in {where}")


def fail():
    raise Unpicklable("trouble", "paradise")


def refusals(folder):
    dataset = data.TensorDataset(*labelled(8))
    attempts = {
        "no all_reduce": train_with,
        "other data": lambda: train_with([helpers.examples(4, seed=rank())]),
        "other streams": lambda: train_with(iter([helpers.examples(4, seed=rank())] * 2)),
        "other seeds": lambda: fit(labelled(5), seed=rank(), run_dir=folder / "seeds"),
        "other models": lambda: train_with(state={"w": torch.ones(2 + rank())}),
        "sampler": lambda: fit(data.DataLoader(dataset, 2, sampler=data.DistributedSampler(dataset))),
        "file for a folder": lambda: train_with(run_dir=folder / "train.en"),
        "lost history": lambda: resumable(folder / "lost-history", 3),
        "unpicklable": lambda: pf.distributed.on_main(fail),
    }
    resumable(folder / "lost-history", 1)
    if rank() == 0:
        (folder / "lost-history/history.jsonl").unlink()
        (folder / "lost-history/history.jsonl").mkdir()
    errors = {}
    for name, attempt in attempts.items():
        try:
            attempt()
        except Exception as error:
            errors[name] = f"{type(error).__name__}: {error}"
    return errors


def resumable(run_dir, steps):
    """An epoch has three steps."""
    optimizer = pf.optim.adamw(0.01)
    step = pf.make_train_step(outside(pf.gradient(helpers.squared_error)), optimizer)
    state = pf.init_state(helpers.mlp_params(), optimizer)
    batches = pf.data.batches(helpers.examples(13), 3, seed=1)
    states = [state for state, _ in pf.train(step, state, batches, steps, run_dir, micro_batches=2)]
    return len(states), states[-1].params


def noisy_run(run_dir, hooks=()):
    net = network(nn.BatchNorm1d(8), nn.Dropout(0.3), seed=rank())
    options = {"batch_size": 4, "micro_batches": 2, "epochs": 3, "save_every": 2, "keep": 20}
    return fit(labelled(28), net, run_dir=run_dir, hooks=hooks, **options)


TINY = "--vocabulary 300 --width 16 --heads 2 --feed-forward 32 --encoder-layers 1 --decoder-layers 1"
TINY += " --max-length 16 --batch-tokens 48 --dropout 0.1 --no-compile --precision fp32 --device cpu"


def command(folder, name, steps):
    files = ["--train", str(folder / "train.en"), str(folder / "train.de"), "--run-dir", str(folder / name)]
    return ["train", "--preset", "multi30k-quick", *files, *TINY.split(), "--steps", str(steps)]


def everything(folder):
    results = {name: scenario() for name, scenario in LIKE_ONE_PROCESS.items()}
    results |= {f"jit {name}": scenario() for name, (scenario, _) in COMPILED.items()}
    results |= {
        one.__name__: one() for one in (traffic, shares, masks, unseeded, lone_rank, running_mean, lengths)
    }
    results |= {one.__name__: one(folder) for one in (output, refusals)}
    results["from one rank"] = resumable(folder / "from-one", 9)
    resumable(folder / "from-two", 4)
    results["uninterrupted"] = noisy_run(folder / "uninterrupted")
    results["commands"] = [cli.main(command(folder, "whole", 6)), cli.main(command(folder, "halves", 3))]
    return results


def interrupted(folder):
    """Rank 1 is killed in the first start, and asked to stop in the second."""
    start = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    if os.environ["RANK"] == "0":  # as on a machine that has seen none of the failures itself
        os.environ["TORCHELASTIC_RESTART_COUNT"] = "0"

    def note(line):
        with (folder / f"notes-{rank()}").open("a") as notes:
            print(line, file=notes)

    def hook(event):
        if isinstance(event, pf.hooks.RunStart):
            note(f"starts at {event.step}")
        if isinstance(event, pf.hooks.BatchStart) and event.phase == "train" and rank() == 1:
            number = {(0, 6): signal.SIGKILL, (1, 7): signal.SIGTERM}.get((start, event.step))
            if number:
                signal.raise_signal(number)

    signal.signal(signal.SIGTERM, lambda *_: None)  # so that torchrun's own cannot come before the note
    try:
        return noisy_run(folder / "interrupted", [hook])
    except (SystemExit, RuntimeError) as error:
        note(f"exits with {error.code}" if isinstance(error, SystemExit) else "fails")
        raise


def on_gpus(folder):
    return {name: scenario("cuda") for name, scenario in ON_GPUS.items()}


if __name__ == "__main__":
    warnings.simplefilter("error", pf.EagerWarning)
    job, place = sys.argv[1], Path(sys.argv[2])
    torch.save(globals()[job](place), place / f"{job}-{rank()}.pt")
