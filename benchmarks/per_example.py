"""Each example's gradient of a small MLP, by `pf.per_example`, beside loops over the examples.

All variants give the same stacked gradients. The eager loop is plain PyTorch, and the compiled one calls
`pf.jit` of the gradient function on each example. The loops' examples are sliced beforehand.
"""

import rich
import torch
import tyro
from torch import nn

import purefit as pf


def main(examples: int = 128, width: int = 64, seconds: float = 2.0, threads: int | None = None) -> None:
    """Print the time for one batch.

    Args:
        examples: In the batch.
        width: The MLP has 20 inputs, so many hidden units, and 5 classes.
        seconds: About how long each variant is timed for.
        threads: By default, torch's choice.
    """
    torch.set_num_threads(threads or torch.get_num_threads())
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(20, width), nn.ReLU(), nn.Linear(width, 5)).to(device)
    model, key, weights = pf.from_module(net), pf.random.key(0, device), dict(net.named_parameters())
    x = pf.random.normal(key, (examples, 20))
    y = x[:, :5].argmax(-1)
    singles = list(zip(x.split(1), y.split(1), strict=True))

    loss_fn = pf.supervised(model, "cross_entropy")
    single, vmapped = pf.jit(pf.gradient(loss_fn)), pf.per_example.gradients(loss_fn)
    compiled = pf.jit(vmapped)

    def eager_loop():
        leaves = list(weights.values())
        rows = [torch.autograd.grad(nn.functional.cross_entropy(net(x), y), leaves) for x, y in singles]
        return dict(zip(weights, map(torch.stack, zip(*rows, strict=True)), strict=True))

    variants = {
        "loop, eager": eager_loop,
        "loop, compiled": lambda: pf.tree.stack([single(model.params, {}, one, key)[0] for one in singles]),
        "per_example, eager": lambda: vmapped(model.params, {}, (x, y), key)[0],
        "per_example, compiled": lambda: compiled(model.params, {}, (x, y), key)[0],
    }
    result = pf.benchmark(variants, seconds=seconds, profile=False)
    for variant in variants.values():
        torch.testing.assert_close(variant(), eager_loop())
    print(f"MLP 20-{width}-5, {examples} examples, {device}, {torch.get_num_threads()} threads")
    rich.print(result)
    speedup = min(result.speedup("per_example, compiled", over=loop) for loop in (0, 1))
    print(f"compiled, it is {speedup:.1f} times as fast as the faster loop")


if __name__ == "__main__":
    tyro.cli(main)
