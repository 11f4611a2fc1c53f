"""A GPT-2 of 103M parameters on gloo ranks: `fit` beside torch's `fully_shard` and `DistributedDataParallel`.

Each contestant has ranks of its own, with one thread each. Those that are compared take steps in turn. A
peak is the most resident memory that any rank has held, less what it held after its imports. Bytes are
counted on the loopback interface, so nothing else may use it meanwhile.
"""

import multiprocessing
import os
import socket
import statistics
import tempfile
import time
from pathlib import Path

import torch
import tyro
from torch import distributed
from torch.distributed.fsdp import fully_shard
from transformers import GPT2Config, GPT2LMHeadModel, logging

import purefit as pf
from benchmarks.memory import resident
from benchmarks.peers.turns import caches_in
from purefit.distributed import buckets

RATE, WARM_UP = 1e-4, 2  # steps that are not timed


def network(layers, device="cpu"):
    with torch.device(device):
        net = GPT2LMHeadModel(GPT2Config(n_layer=layers, use_cache=False))
    net.loss_type = "ForCausalLM"
    return net


def ours(shard, compile):
    def train(layers, tokens, wait):
        def hook(event):
            if isinstance(event, pf.hooks.BatchStart):
                wait()

        batches = [{"input_ids": one, "labels": one} for one in tokens]
        net = network(layers, "meta" if shard else "cpu")
        options = {"epochs": 1, "shard": shard, "compile": compile, "hooks": [hook], "progress": False}
        assert pf.fit(net, pf.optim.adamw(RATE), "model", batches, **options).compiled == compile

    return train


def plain_loop(net, tokens, wait):
    optimizer = torch.optim.AdamW(net.parameters(), RATE, fused=True)
    for batch in tokens:
        wait()
        own = batch.chunk(distributed.get_world_size())[distributed.get_rank()]
        net(input_ids=own, labels=own).loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def fsdp(layers, tokens, wait):
    net = network(layers, "meta")
    for block in net.transformer.h:
        fully_shard(block)
    fully_shard(net).to_empty(device="cpu")
    for parameter in net.parameters():
        torch.nn.init.normal_(parameter.detach().to_local(), std=0.02)
    plain_loop(net, tokens, wait)


def ddp(layers, tokens, wait):
    net = torch.nn.parallel.DistributedDataParallel(network(layers), gradient_as_bucket_view=True)
    plain_loop(net, tokens, wait)


CONTESTANTS = {
    "fully_shard": fsdp,
    "fit(shard=True)": ours(True, False),
    "fit(shard=True), compiled": ours(True, True),
    "DistributedDataParallel": ddp,
    "fit": ours(False, False),
    "fit, compiled": ours(False, True),
}


def be_rank(name, settings, pipe, layers, shape):
    os.environ.update(settings)
    torch.set_num_threads(1)
    logging.set_verbosity_error()
    pf.distributed.world()
    fit, before = pf.fit, resident("VmRSS")  # noqa: F841 (its imports are lazy)

    def wait():
        pipe.send(resident("VmHWM") - before)
        pipe.recv()

    torch.manual_seed(0)
    CONTESTANTS[name](layers, torch.randint(50_257, shape), wait)
    pipe.send(resident("VmHWM") - before)


def start(name, ranks, folder, *arguments):
    """A pipe to each rank, which sends its peak before each step and waits for leave to take it."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
    context, pipes = multiprocessing.get_context("spawn"), []
    for rank in range(ranks):
        settings = address | {"RANK": str(rank), "WORLD_SIZE": str(ranks), "GLOO_SOCKET_IFNAME": "lo"}
        ours, theirs = context.Pipe()
        context.Process(target=be_rank, args=(name, settings | caches_in(folder), theirs, *arguments)).start()
        pipes.append(ours)
    return pipes


def sent_on_loopback():
    return int(Path("/sys/class/net/lo/statistics/tx_bytes").read_text())


def activation_bytes(layers, shape):
    """What a forward pass saves for the backward pass, and two gradients of the logits."""
    net, saved = network(layers), {}

    def note(x):
        saved[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
        return x

    with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
        output = net(input_ids=(tokens := torch.zeros(shape, dtype=torch.int64)), labels=tokens)
    for weight in net.parameters():
        saved.pop(weight.data_ptr(), None)
    return sum(saved.values()) + 2 * output.logits.nbytes


def race(names, ranks, steps, layers, shape):
    """For each contestant: the seconds of each timed step, the bytes that a rank sends in one, its peak."""
    with tempfile.TemporaryDirectory() as folder:
        teams = {name: start(name, ranks, folder, layers, (WARM_UP + steps + 1, *shape)) for name in names}
        peaks = {name: max(pipe.recv() for pipe in pipes) for name, pipes in teams.items()}
        seconds, sent = {name: [] for name in names}, {}
        for step in range(WARM_UP + steps + 1):
            for name, pipes in teams.items():
                began, count = time.perf_counter(), sent_on_loopback()
                for pipe in pipes:
                    pipe.send(None)
                peaks[name] = max(pipe.recv() for pipe in pipes)
                if WARM_UP <= step < WARM_UP + steps:  # the last one also ends the run
                    seconds[name].append(time.perf_counter() - began)
                    sent[name] = (sent_on_loopback() - count) / ranks
        for child in multiprocessing.active_children():
            child.join()
    return {name: (seconds[name], sent[name], peaks[name]) for name in names}


def main(
    sharded: bool = True,
    unsharded: bool = True,
    compiled: bool = True,
    ranks: int = 2,
    steps: int = 7,
    layers: int = 9,
    rows: int = 2,
    length: int = 128,
) -> None:
    """Print a table of times, peaks and bytes, with the formulas of docs/ranks.md beside them.

    Args:
        sharded: Run the sharded contestants.
        unsharded: Run the others.
        compiled: Also run `fit(compile=True)`.
        ranks: Each needs a core.
        steps: To time.
        layers: Of the GPT-2.
        rows: In each rank's batch.
        length: Tokens in each row.
    """
    sizes = [x.nbytes for x in network(layers, "meta").parameters()]
    weights, share = sum(sizes), (ranks - 1) / ranks
    unit, activations = max(*sizes, buckets.BUCKET_BYTES), activation_bytes(layers, (rows, length))
    print(f"W = {weights / 1e6:.0f} MB, U = {unit / 1e6:.0f} MB, A = {activations / 1e6:.0f} MB")
    print("| | seconds a step (range) | of the peer's | peak | of the peer's | by formula ", end="")
    print(f"| sent | by formula |\n{'|---' * 8}|")
    everyone = list(CONTESTANTS)
    for is_sharded in [True] * sharded + [False] * unsharded:
        names = (everyone[:3] if is_sharded else everyone[3:])[: 2 + compiled]
        results = race(names, ranks, steps, layers, (ranks * rows, length))
        peer_seconds, _, peer_peak = results[names[0]]
        memory = activations + (4 * weights / ranks + 6 * unit if is_sharded else 5 * weights + 3 * unit)
        expected = (2 + is_sharded) * weights * share
        for name, (seconds, sent, peak) in results.items():
            median = statistics.median(seconds)
            print(
                f"| `{name}` | {median:.2f} ({min(seconds):.2f} to {max(seconds):.2f}) "
                f"| {median / statistics.median(peer_seconds):.2f} | {peak / 1e6:,.0f} MB "
                f"| {peak / peer_peak:.2f} | {memory / 1e6:,.0f} MB | {sent / 1e6:,.0f} MB "
                f"| {expected / 1e6:,.0f} MB |",
                flush=True,
            )


if __name__ == "__main__":
    tyro.cli(main)
