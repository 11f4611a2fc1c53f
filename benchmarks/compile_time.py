"""The time to the first step of a `transformers` GPT-2, under `pf.jit` and under `torch.compile`.

Each figure is from a new process, and counts from when its imports are done and its model is built. A cold
one has empty caches, and a warm one has those that the cold one left.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time

import torch
import tyro
from torch.nn import functional


def measure(library: str, layers: int, precision: str) -> dict[str, float]:
    """Width 192, 8,000 tokens, batches of 8 by 128, AdamW."""
    from transformers import GPT2Config, GPT2LMHeadModel

    from purefit import Loss, from_module, gradient, init_state, jit, make_train_step, optim, with_precision

    torch.manual_seed(0)
    sizes = {"vocab_size": 8000, "n_positions": 128, "n_embd": 192, "n_layer": layers, "n_head": 6}
    net = GPT2LMHeadModel(GPT2Config(**sizes, use_cache=False, bos_token_id=0, eos_token_id=0))
    tokens, labels = torch.randint(8000, (2, 8, 128))

    def cost(output):
        return functional.cross_entropy(output.logits.float().flatten(0, 1), labels.flatten())

    def ours():
        model, optimizer = from_module(net), optim.adamw()

        def loss_fn(params, buffers, tokens, key):
            return Loss.mean(cost(model.apply(params, buffers, key, tokens, train=True)[0]), tokens.numel())

        step = jit(make_train_step(gradient(with_precision(loss_fn, precision)), optimizer), donate=True)
        state = init_state(model.params, optimizer, 0, model.buffers)
        while True:
            state, logs = step(state, tokens)
            yield logs["loss"]

    def theirs():
        loss_of = torch.compile(lambda: cost(net(tokens)))
        optimizer = torch.optim.AdamW(net.parameters(), fused=True)
        while True:
            with torch.autocast("cpu", enabled=precision == "bf16"):
                loss = loss_of()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            yield loss

    steps, times = ours() if library == "pf.jit" else theirs(), []
    for _ in range(6):
        began = time.perf_counter()
        next(steps).item()
        times.append(time.perf_counter() - began)
    return {"first": times[0], "later": statistics.median(times[1:])}


def main(precision: str | None = None) -> None:
    """Print a table. `precision` is by default the faster one on this CPU."""
    from purefit import fastest_precision

    precision = precision or fastest_precision("cpu")
    print(f"| {precision} | layers | first step, cold | warm | a later step |\n|---|---|---|---|---|")
    for library, layers in [("torch.compile", 6), ("pf.jit", 6), ("pf.jit", 24)]:
        with tempfile.TemporaryDirectory() as folder:
            caches = dict.fromkeys(("TMPDIR", "TORCHINDUCTOR_CACHE_DIR", "TORCH_HOME"), folder)
            call = f"measure({library!r}, {layers}, {precision!r})"
            script = f"import json; from benchmarks.compile_time import measure; print(json.dumps({call}))"
            command = [sys.executable, "-c", script]
            outputs = [subprocess.check_output(command, env=os.environ | caches) for _ in range(2)]
        cold, warm = map(json.loads, outputs)
        figures = f"{cold['first']:.1f} s | {warm['first']:.1f} s | {1000 * warm['later']:.0f} ms"
        print(f"| `{library}` | {layers} | {figures} |", flush=True)


if __name__ == "__main__":
    tyro.cli(main)
