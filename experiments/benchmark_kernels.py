"""Four ways to compute a Gaussian kernel density of handwritten digits, side by side."""

from pathlib import Path

import matplotlib.pyplot as plt
import rich
import torch
from sklearn.datasets import load_digits

import purefit as pf

FOLDER = Path("runs/benchmark_kernels")

images = torch.tensor(load_digits().data / 16, dtype=torch.float32)
queries, points = images[:256], images[256:]


def by_differences(queries, points):
    distances = (queries[:, None] - points).square().sum(-1)  # through [queries, points, pixels]
    return (-distances / 2).logsumexp(1)


def by_product(queries, points):
    distances = queries.square().sum(1)[:, None] - 2 * queries @ points.T + points.square().sum(1)
    return (-distances / 2).logsumexp(1)


variants = {
    "differences": by_differences,
    "differences, jit": pf.jit(by_differences),
    "product": by_product,
    "product, jit": pf.jit(by_product),
}
result = pf.benchmark(variants, queries, points, trace=FOLDER / "trace.json")
rich.print(result)

# After the benchmark, whose first calls must be the ones that compile.
for variant in variants.values():
    torch.testing.assert_close(variant(queries, points), by_differences(queries, points))

names = [one.name for one in result]
figure, (times, memory) = plt.subplots(1, 2, figsize=(9, 2.8), sharey=True, layout="constrained")
for one in result:
    times.plot([1e3 * time for time in one.times], [one.name] * len(one.times), "o", alpha=0.4)
times.set(xscale="log", xlabel="ms a call, in each round")
times.invert_yaxis()
memory.bar_label(memory.barh(names, [one.peak_memory / 2**20 for one in result], color="grey"), fmt=" %.1f")
memory.margins(x=0.15)
memory.set(xlabel="peak memory, MiB")
figure.savefig(FOLDER / "variants.png", dpi=150)
print(f"\nThe chart is {FOLDER / 'variants.png'}. Open {FOLDER / 'trace.json'} in Perfetto.")
