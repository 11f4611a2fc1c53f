from pathlib import Path

import torch
import tyro

import purefit as pf
from benchmarks.peers.report import Report
from benchmarks.peers.targets import CPU_ROWS, GPU_ROWS, Bench


def matrix_rate(precision: str, device: str) -> float:
    """FLOP/s of a large square product, by the faster of torch's two libraries on the CPU."""
    size = 2048 if device == "cpu" else 8192
    x = torch.randn(size, size, device=device, dtype=torch.bfloat16 if precision == "bf16" else torch.float32)
    inputs = {"default": x} | ({"oneDNN": x.to_mkldnn()} if device == "cpu" and precision == "fp32" else {})
    variants = {name: lambda one=one: torch.nn.functional.linear(one, x) for name, one in inputs.items()}
    return max(one.flops_per_second for one in pf.benchmark(variants, flops=2 * size**3, profile=False))


def main(
    data: Path,
    rows: tuple[str, ...] = (),
    models: tuple[str, ...] = (),
    device: str = "cpu",
    fashion: Path = Path("/usr/share/datasets/fashion-mnist"),
    run: Path | None = None,
    rounds: int = 5,
    compile_times: bool = True,
    out: Path = Path("runs/bench"),
) -> None:
    """Run purefit beside its peers, and write table.md and chart.png.

    Args:
        data: The corpora that docs/development.md lists.
        rows: By default all. CPU: quick, base, mlp, sweep, cnn, short, beam, line, start, beam-base,
            line-base, models, padded, inference. GPU: base, multi30k, repeat.
        models: For the rows of stock models. By default GPT-2, BERT, Llama, ResNet-18, LSTM and MLP. There
            are also ViT and ConvNeXt.
        device: cpu or cuda.
        fashion: Fashion-MNIST's `.gz` files.
        run: A finished multi30k-quick run for the search. By default one is trained.
        rounds: Timed turns of each contestant.
        compile_times: In the row `models`, start whoever compiles twice, first with empty caches.
        out: Where the results go, after each row.
    """
    known = CPU_ROWS if device == "cpu" else GPU_ROWS
    if unknown := set(rows) - known.keys():
        raise SystemExit(f"there is no row {min(unknown)!r} on {device}; there are {', '.join(known)}")
    machine = (
        f"{torch.get_num_threads()} CPU threads" if device == "cpu" else torch.cuda.get_device_name(device)
    )
    rates = {name: matrix_rate(name, device) for name in sorted({"fp32", pf.fastest_precision(device)})}
    report = Report(f"{machine}, torch {torch.__version__}", rates)
    bench = Bench(report, data, fashion, run, device, rounds, compile_times, models)
    for name in rows or known:
        print(f"measuring {name}", flush=True)
        known[name](bench)
        report.write(out)
    print(report.markdown())


if __name__ == "__main__":
    tyro.cli(main)
