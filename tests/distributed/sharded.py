"""What sharded ranks do. Each of `LIKE_ONE_PROCESS` also runs in one process, for the expected result."""

import functools
import io
import json
import shutil
import sys
import warnings
import weakref
from pathlib import Path
from unittest import mock

import safetensors.torch
import torch
import torch.distributed.tensor  # before the ranks are forked, since it is slow
from torch import nn
from torch.utils.checkpoint import checkpoint

import purefit as pf
from purefit import cli
from purefit._internal import shards, torch_private
from purefit._internal.deferred import Deferred
from purefit.compiler.lowering import Options
from purefit.distributed import buckets, units
from purefit.fit import compiling, training
from tests.distributed import forked

VOCABULARY, WIDTH = 11, 5  # neither two nor three ranks divide them
SMALL_UNITS = 900  # bytes, so that these small models travel in several


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 7), nn.Linear(7, WIDTH)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).tanh())


class Net(nn.Module):
    """It has a tied weight, a single number, a leaf with one row, and one that is never used."""

    def __init__(self, around=lambda block: block):
        super().__init__()
        self.embedding, self.blocks = (
            nn.Embedding(VOCABULARY, WIDTH),
            nn.ModuleList(Block() for _ in range(3)),
        )
        self.gate, self.unused = nn.Linear(WIDTH, 1), nn.Linear(2, 2)
        self.head, self.scale = nn.Linear(WIDTH, VOCABULARY, bias=False), nn.Parameter(torch.tensor(0.7))
        self.head.weight, self.around = self.embedding.weight, around

    def forward(self, tokens):
        x = self.embedding(tokens).mean(1)
        for block in self.blocks:
            x = self.around(block)(x)
        return self.head(x * self.gate(x).sigmoid()) * self.scale


class Experts(Net):
    """Each rank's examples choose other blocks, so the ranks ask for other weights, in other orders."""

    def forward(self, tokens):
        x, rows = self.embedding(tokens).mean(1), []
        for row, choice in zip(x, tokens[:, 0].tolist(), strict=True):
            rows.append(self.blocks[choice % 3](row))
        return self.head(torch.stack(rows))


class Assorted(nn.Module):
    """torch's layers that take views of their weights, or hand them to a fused kernel."""

    def __init__(self):
        super().__init__()
        self.embedding, self.recurrent = (
            nn.Embedding(VOCABULARY, 4, sparse=True),
            nn.LSTM(4, 4, batch_first=True),
        )
        self.layer = nn.TransformerEncoderLayer(4, 2, 5, dropout=0, batch_first=True)
        self.convolution = nn.utils.parametrizations.weight_norm(nn.Conv1d(3, 5, 2))
        self.mix, self.head = (
            nn.Parameter(torch.randn(5, 3, dtype=torch.complex128)),
            nn.Linear(15, VOCABULARY),
        )

    def forward(self, tokens):
        x = self.convolution(self.layer(self.recurrent(self.embedding(tokens))[0]))
        masked = self.head.weight.clone()
        masked[:, ::2].mul_(0.5)  # a write to a copy is no write to the weight
        return nn.functional.linear((x * self.mix).abs().flatten(1), masked, self.head.bias)


def built(kind=Net, *arguments, seed=0):
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        return kind(*arguments).double()


def examples(count=14):
    """In batches of 6, the last has fewer rows than three ranks."""
    tokens = (pf.random.uniform(pf.random.key(3), (count, 3)) * VOCABULARY).long()
    return tokens, tokens.sum(1) % VOCABULARY


def whole(tree):
    return pf.tree.copy(pf.distributed.whole(tree))


def adamw():
    return pf.optim.chain(
        pf.optim.clip_by_global_norm(0.3), pf.optim.adamw(0.01), pf.optim.moving_average(0.9)
    )


def muon():
    matrices = pf.optim.muon(0.02, ns_dtype=torch.float64)
    return pf.optim.by_path({"blocks.*.[ud]*.weight": matrices}, default=adamw())


def trust_ratio():
    """A rule of the user's, with norms, means and a product over whole leaves."""

    def rule(grads, state, params):
        def one(grad, param):
            grad = grad @ (grad.T @ grad).tanh() + grad if grad.ndim == 2 else grad - grad.mean() / 2
            return grad * (1 + param.norm()) / (1 + grad.square().mean().sqrt())

        rows = pf.tree.map(lambda old, x: old / 2 + x.abs().sum(), state["sizes"], grads)
        return pf.tree.map(one, grads, params), {"sizes": rows}

    def slots(params):
        return {"sizes": pf.tree.map(lambda x: torch.zeros((), dtype=torch.float64), params)}

    return pf.optim.chain(pf.optim.from_rule(rule, slots), pf.optim.sgd(0.01))


def outside(loss_fn):
    return pf.all_reduce(pf.accumulate(pf.gradient(loss_fn)))


def inside(loss_fn):
    return pf.accumulate(pf.all_reduce(pf.gradient(loss_fn)))


def alone(loss_fn):
    return pf.all_reduce(pf.gradient(loss_fn))


def by_hand(net=None, optimizer=adamw, wrap=alone, micro_batches=None, jit=None, place=pf.shard, **options):
    model, optimizer = place(net or built()), optimizer()
    step = pf.make_train_step(wrap(pf.supervised(model, "cross_entropy", **options)), optimizer)
    step = step if jit is None else pf.jit(step, **{"backend": "aot_eager"} | jit)
    state, rows = pf.init_state(model.params, optimizer, 0, model.buffers), []
    batches = pf.data.batches(examples(), 6, seed=0)
    for state, logs in pf.train(step, state, batches, 3, micro_batches=micro_batches):  # noqa: B007, B020
        rows.append({name: logs[name] for name in ("loss", "weight", "grad_norm")})
    return whole(state), rows


def own_update():
    """A step that is not `make_train_step`'s, with plain operations on the sharded leaves."""
    model = pf.shard(built())
    grad_fn = pf.all_reduce(pf.mean_gradient(pf.supervised(model, "cross_entropy")))

    def step(params, batch):
        grads, loss = grad_fn(params, {}, batch, pf.random.key(0))
        return pf.tree.map(
            lambda x, grad: x - 0.1 * grad / (1 + pf.tree.norm(grads)), params, grads
        ), loss.value

    *_, last = pf.train(step, model.params, pf.data.batches(examples(), 6, seed=0), 3)
    return whole(last)


def values_in_a_hook():
    """Numbers that are read from sharded leaves are those of the whole, and may steer the run."""
    seen = []

    def hook(event):
        if isinstance(event, pf.hooks.BatchEnd) and event.phase == "train":
            x = event.state.params["blocks.0.up.weight"]
            seen.append([float(x.sum()), x.max().item(), bool((x == x.min()).any()), x.sum(0)[:1].item()])
            seen.append([x.tolist(), float(f"{x.mean():.6f}"), float(event.state.params["gate.bias"])])
            params = pf.tree.map(lambda x: x / max(1, x.norm().item()), event.state.params)
            return event.state.replace(params=params)

    return outcome(fit(hooks=[hook], epochs=1, batch_size=7)), seen


def partly_frozen(*around):
    net = built(Net, *around)
    net.blocks[0].requires_grad_(False)
    return pf.freeze(pf.from_module(net), "embedding")


def with_hook():
    net = built()
    net.blocks[1].up.weight.register_hook(lambda grad: grad * torch.arange(WIDTH))
    return net


def reentrant(block):
    return lambda x: checkpoint(block, checkpoint(block, x, use_reentrant=True), use_reentrant=True)


def outcome(run):
    rows = [{name: x for name, x in row.items() if name != "time"} for row in run.history]
    return whole((run.model.params, run.state, run.best_state)), rows


def fit(net=None, optimizer=None, **options):
    data = examples()
    options = {"epochs": 2, "batch_size": 6, "valid": examples(7), "shard": True, "progress": False} | options
    return pf.fit(
        net or built(), optimizer or adamw(), "cross_entropy", data, metrics=["accuracy"], **options
    )


def fit_large(**options):
    """As a model of many parameters is treated: the update is in place, and the best state is parked."""
    with (
        mock.patch.object(training, "_LARGE", 10),
        mock.patch.object(compiling, "Options", functools.partial(Options, backend="aot_eager")),
    ):
        statistics = []
        hook = pf.hooks.gradient_statistics(lambda step, found: statistics.append(found), every=2)
        run = fit(hooks=[hook], restore_best=True, **options)
    assert run.compiled == bool(options.get("compile"))
    return outcome(run), pf.distributed.gather(statistics)[0]


def after_fit():
    run, (tokens, labels) = fit(epochs=1), examples(7)
    scores = pf.evaluate(run.model, "cross_entropy", (tokens, labels), ["accuracy"], batch_size=3)
    applied, _ = pf.distributed.gathering(run.model.apply)(
        run.model.params, run.model.buffers, pf.random.key(0), tokens, train=False
    )
    longer = fit(run.model, resume=run, shard=False)
    outputs = pf.predict(run.model, tokens, batch_size=3), applied, run.module()(tokens).detach()
    return scores, outputs, pf.state_dict(run.model), outcome(longer)


class Resettable(Net):
    def reset_parameters(self):
        nn.init.constant_(self.scale, 0.7)

    def _init_weights(self, layer):
        if isinstance(layer, Block):
            nn.init.orthogonal_(layer.down.weight)


def on_meta(kind=Resettable):
    with torch.device("meta"):
        return nn.Sequential(kind()).double()[0]


def torchs_optimizer():
    net = built()
    groups = [{"params": net.blocks.parameters(), "lr": 0.02}, {"params": net.embedding.parameters()}]
    for name, x in net.named_parameters():
        x.requires_grad_(name.startswith(("blocks", "embedding")))
    return outcome(fit(net, torch.optim.SGD(groups, 0.1, momentum=0.9)))


def by_other_collectives():
    """Those that a GPU takes."""
    with mock.patch.object(units, "_is_gloo", lambda device: False):
        return by_hand()


LIKE_ONE_PROCESS = {
    "plain": by_hand,
    "accumulate inside": lambda: by_hand(wrap=outside, micro_batches=2),
    "accumulate outside": lambda: by_hand(wrap=inside, micro_batches=2),
    "remat": lambda: by_hand(built(Net, pf.remat)),
    "reentrant checkpoint": lambda: by_hand(built(Net, reentrant), wrap=outside, micro_batches=2),
    "frozen": lambda: by_hand(partly_frozen()),
    "gradient hook": lambda: by_hand(with_hook()),
    "experts": lambda: by_hand(built(Experts), wrap=outside, micro_batches=2),
    "assorted layers": lambda: by_hand(built(Assorted)),
    "muon": lambda: by_hand(optimizer=muon),
    "own rule": lambda: by_hand(optimizer=trust_ratio),
    "own update": own_update,
    "other collectives": by_other_collectives,
    "jit": lambda: by_hand(built(Net, pf.remat), jit={"donate": True}),
    "jit, accumulating and frozen": lambda: by_hand(partly_frozen(), adamw, outside, 2, {"dynamic": False}),
    "jit and muon": lambda: by_hand(optimizer=muon, wrap=inside, micro_batches=2, jit={"donate": True}),
    "fit": lambda: outcome(fit(micro_batches=2)),
    "fit in place": fit_large,
    "fit compiled": lambda: fit_large(compile=True, epochs=1, batch_size=7),
    "fit with torch's optimizer": torchs_optimizer,
    "fit from the meta device": lambda: outcome(fit(on_meta(), seed=5)),
    "values in a hook": values_in_a_hook,
    "after fit": after_fit,
    "unsharded": lambda: by_hand(place=pf.from_module),
    "unsharded experts": lambda: by_hand(built(Experts), adamw, outside, 2, place=pf.from_module),
    "unsharded, reentrant": lambda: by_hand(built(Net, reentrant), place=pf.from_module),
    "unsharded jit": lambda: by_hand(None, adamw, outside, 2, {"dynamic": False}, pf.from_module),
}


def in_bf16():
    """Autocast beside unsharded ranks, which round alike; and weights that are bf16 themselves."""
    cast = [by_hand(built().float(), place=place, precision="bf16") for place in (pf.shard, pf.from_module)]
    return cast, [by_hand(built().bfloat16(), place=place) for place in (pf.shard, pf.from_module)]


def local_sizes():
    model, optimizer = pf.shard(partly_frozen()), adamw()
    state = pf.init_state(model.params, optimizer, 0, model.buffers)
    grads, _ = alone(pf.supervised(model, "cross_entropy"))(
        state.params, state.buffers, examples(), state.key
    )
    leaves = pf.tree.flatten({"state": state, "grads": grads})
    return {path: (x.numel(), shards.local(x).numel()) for path, x in leaves.items() if x.ndim == 2}


class Watching(torch_private.DispatchMode):
    """Notes each product and each sum over the ranks and, at each product, how many whole weights exist."""

    def __init__(self):
        super().__init__()
        self.events, self.gathered, self.alive = [], [], []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if Deferred in types:
            return NotImplemented
        if func is torch.ops.aten.mm.default:
            self.events.append("product")
            self.alive.append(len({one() for one in self.gathered} - {None}))
        result = func(*args, **kwargs or {})
        if func is torch.ops.purefit.gather.default:
            self.gathered.append(weakref.ref(result.untyped_storage()))
        return result

    def noting(self, collective):
        def send(tensor, *arguments, **options):
            self.events += ["sum"] * (tensor.numel() > 10)
            return collective(tensor, *arguments, **options)

        return send


def watched_passes(place, jit):
    """Of twelve layers that each fill a unit. With its dropout, the module runs on copies of its weights."""
    model = place(nn.Sequential(*(nn.Linear(10, 10, bias=False) for _ in range(12)), nn.Dropout(0)).double())
    grad_fn, watching = alone(pf.supervised(model, "mse")), Watching()
    grad_fn = pf.jit(grad_fn, backend="aot_eager") if jit else grad_fn
    arguments = model.params, {}, (torch.ones(2, 10), torch.ones(2, 10)), pf.random.key(0)
    grad_fn(*arguments)
    noted = {
        name: watching.noting(getattr(torch.distributed, name))
        for name in ("all_reduce", "all_to_all_single")
    }
    with mock.patch.multiple(torch.distributed, **noted), watching:
        grad_fn(*arguments)
    return watching.events, watching.alive


def gathers_under_remat():
    """Of a step through two blocks of six units each."""
    blocks = [nn.Sequential(*(nn.Linear(10, 10, bias=False) for _ in range(6)), nn.Tanh()) for _ in range(2)]
    for block in blocks:
        block.forward = pf.remat(block.forward)
    model = pf.shard(nn.Sequential(*blocks, nn.Linear(10, 10, bias=False)).double())
    arguments = model.params, {}, (torch.ones(2, 10), torch.ones(2, 10)), pf.random.key(0)
    (grad_fn := alone(pf.supervised(model, "mse")))(*arguments)
    with mock.patch.object(
        units.Unit, "start_gather", autospec=True, side_effect=units.Unit.start_gather
    ) as spy:
        grad_fn(*arguments)
    return spy.call_count


def kept_gradients():
    """Those of a first call and a copy of them, after two more calls; and what is left of those two's."""
    model, key = pf.from_module(built()), pf.random.key(0)
    grad_fn = alone(pf.supervised(model, "cross_entropy"))
    first = grad_fn(model.params, {}, examples(), key)[0]
    copies, later = pf.tree.map(torch.clone, first), []
    for count in (3, 4):
        later.append(
            weakref.ref(grad_fn(model.params, {}, examples(count), key)[0]["scale"].untyped_storage())
        )
    del grad_fn
    return first, copies, [one() for one in later]


def unseeded():
    return whole(pf.shard(built(seed=pf.distributed.world().rank)).params)


def donation():
    model, optimizer = pf.shard(built()), adamw()
    step = pf.make_train_step(alone(pf.supervised(model, "cross_entropy")), optimizer)
    step, states = pf.jit(step, donate=True, backend="aot_eager"), [pf.init_state(model.params, optimizer)]
    addresses = []
    for _ in range(3):
        states.append(step(states[-1], examples())[0])
        addresses.append(shards.local(states[-1].params["embedding.weight"]).data_ptr())
    return len(set(addresses)), refusal(lambda: shards.local(states[1].params["embedding.weight"]) + 1)


def from_files(folder):
    source = built(Resettable, seed=9).float()
    values = {name: x.detach() for name, x in source.named_parameters()}
    if pf.distributed.is_main():
        (folder / "parts").mkdir()
        names = {name: f"model-{index % 2}.safetensors" for index, name in enumerate(values)}
        for file in set(names.values()):
            part = {name: x for name, x in values.items() if names[name] == file}
            safetensors.torch.save_file(part, folder / "parts" / file)
        (folder / "parts" / "model.safetensors.index.json").write_text(json.dumps({"weight_map": names}))
    pf.distributed.gather(None)
    model = pf.shard(on_meta(), weights=folder / "parts")
    pf.save_weights(folder / "again.safetensors", model)
    again = pf.load_weights(folder / "again.safetensors", pf.shard(on_meta())).value
    return values, whole(model.params), whole(again.params), shards.any_in(again.params)


def resumable(folder, epochs, **options):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*may round differently")
        return outcome(fit(partly_frozen(), run_dir=folder, epochs=epochs, keep=2, **options))


def frozen_files(folder):
    with mock.patch.multiple("purefit.checkpoint.frozen", _LEAST_LEAF=1, _LEAST_TOTAL=1):
        return resumable(folder, 2)


def left_by_break(folder):
    model, optimizer = pf.shard(built()), adamw()
    step = pf.make_train_step(alone(pf.supervised(model, "cross_entropy")), optimizer)
    batches = pf.data.batches(examples(), 6, seed=0)
    for state, _ in pf.train(step, pf.init_state(model.params, optimizer), batches, 9, folder):
        if state.step == 2:
            break
    restored = pf.checkpoint.restore(folder, {"params": state.params}, partial=True)
    return whole(state), whole(restored), shards.any_in(restored)


def command(folder, name, steps, *flags):
    texts = [str(folder / f"train.{language}") for language in ("en", "de")]
    model = "--vocabulary 280 --width 6 --heads 2 --feed-forward 7 --encoder-layers 1 --decoder-layers 1"
    sizes = f"--max-length 12 --batch-tokens 60 --steps {steps} --valid-every 2 --precision fp32 --no-compile"
    sizes += " --softmax-samples 100"
    place = ["--run-dir", str(folder / name), "--train", *texts, "--valid", *texts]
    return cli.main(["train", "--preset", "multi30k-quick", *place, *model.split(), *sizes.split(), *flags])


def commands(folder):
    return [command(folder, "translation", 2, "--shard"), command(folder, "unsharded translation", 2)]


def refusal(attempt):
    try:
        attempt()
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return "accepted"


class Writing(Net):
    def forward(self, tokens):
        self.gate.weight.data.clamp_(-0.1, 0.1)
        return super().forward(tokens)


class Assigning(Net):
    def forward(self, tokens):
        self.gate.weight.data = self.gate.weight.data.clamp(-0.1, 0.1)
        return super().forward(tokens)


class FailsOnOne(Net):
    def forward(self, tokens):
        x = super().forward(tokens)
        return x / (pf.distributed.world().rank - 1 or int("rank one alone"))


def refusals(folder):
    def scheduled():
        net = built()
        return fit(net, torch.optim.lr_scheduler.OneCycleLR(torch.optim.SGD(net.parameters()), 0.1, 9))

    def wrapped(loss_fn):
        return pf.all_reduce(lambda *arguments: pf.gradient(loss_fn)(*arguments))

    def unsupported():
        def rule(grads, state, params):
            return pf.tree.map(lambda x: torch.unique(x).sum() + x, grads), {}

        return pf.optim.from_rule(rule)

    def doubled(block):
        return lambda x: 2 * block(x)

    def on_rank_zero(event):
        if isinstance(event, pf.hooks.EpochEnd) and event.phase == "train" and pf.distributed.is_main():
            pf.state_dict(event.state.params)

    def nested(_):
        def loss_fn(params, buffers, batch, key):
            return pf.distributed.gathering(model.apply)(model.params, {}, key, batch[0], train=False)

        return alone(loss_fn)

    model, edited = pf.shard(built()), partly_frozen()
    edited = edited.replace(buffers=pf.tree.map(torch.neg, edited.buffers))
    attempts = {
        "scheduler": scheduled,
        "assignment": lambda: by_hand(built(Assigning)),
        "on rank zero": lambda: fit(hooks=[on_rank_zero], batch_size=14),
        "nested": lambda: by_hand(wrap=nested),
        "no gathering": lambda: model.apply(model.params, {}, pf.random.key(0), examples()[0], train=False),
        "pickle": lambda: torch.save(model.params, io.BytesIO()),
        "write": lambda: by_hand(built(Writing)),
        "one rank fails": lambda: by_hand(built(FailsOnOne)),
        "no all_reduce": lambda: by_hand(wrap=pf.gradient),
        "wrapper": lambda: by_hand(wrap=wrapped),
        "unsupported rule": lambda: by_hand(optimizer=unsupported),
        "own folders": lambda: fit(run_dir=folder / f"own-{pf.distributed.world().rank}"),
        "other frozen weights": lambda: fit(edited, run_dir=folder / "whole-run", epochs=5),
        "other code": lambda: fit(partly_frozen(doubled), run_dir=folder / "whole-run", epochs=5),
    }
    return {name: refusal(attempt) for name, attempt in attempts.items()}


ON_THREE = ("plain", "accumulate inside", "experts", "muon", "own rule", "other collectives", "fit in place")
ON_THREE += ("assorted layers", "fit from the meta device", "unsharded experts")


def on_three(folder):
    found = {name: LIKE_ONE_PROCESS[name]() for name in ON_THREE}
    resumable(folder / "three-to-two", 2)
    pf.distributed.on_main(lambda: shutil.copytree(folder / "three-to-two", folder / "three-to-one"))
    unsharded = resumable(folder / "unsharded-first", 2, shard=False)
    resumable(folder / "overlapped", 1, shard=False)
    found["overlapped"] = resumable(folder / "overlapped", 2, shard=False), unsharded
    return found | {"sizes": local_sizes(), "frozen files": frozen_files(folder / "frozen")}


def on_two(folder):
    found = {name: one() for name, one in LIKE_ONE_PROCESS.items() if name not in ON_THREE[2:]}
    found["fork"] = outcome(
        fit(partly_frozen(), resume=folder / "three-to-one", run_dir=folder / "fork", epochs=4)
    )
    found["loaded"] = whole(
        pf.load_run(folder / "three-to-one", pf.shard(partly_frozen()), "last").model.params
    )
    for name in ("three-to-two", "unsharded-first", "whole-run"):
        found[name] = resumable(folder / name, 4)
    found["passes"] = {
        (place.__name__, jit): watched_passes(place, jit)
        for place in (pf.shard, pf.from_module)
        for jit in (0, 1)
    }
    return found | {
        "commands": commands(folder),
        "bf16": in_bf16(),
        "remat gathers": gathers_under_remat(),
        "kept": kept_gradients(),
        "unseeded": unseeded(),
        "donation": donation(),
        "files": from_files(folder),
        "break": left_by_break(folder / "break"),
        "refusals": refusals(folder),
    }


def job(scenarios, folder):
    warnings.simplefilter("error", pf.EagerWarning)
    rank, ranks = pf.distributed.world()
    with mock.patch.object(buckets, "BUCKET_BYTES", SMALL_UNITS):
        torch.save(scenarios(folder), folder / f"{ranks}-{rank}.pt")
    pf.distributed.gather(None)


if __name__ == "__main__":
    pf.trace(torch.neg, torch.ones(2))  # for its imports
    for count, scenarios in (3, on_three), (2, on_two):
        forked.run(count, functools.partial(job, scenarios, Path(sys.argv[1])))
