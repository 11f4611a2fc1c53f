"""Each row of the comparison: who runs on what, and what purefit must reach."""

import atexit
import dataclasses
import shutil
import statistics
import subprocess
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import purefit as pf
from benchmarks.peers import (
    commands,
    fitting,
    model_inference,
    model_training,
    models,
    search,
    short_jobs,
    sweeps,
    training,
    turns,
)
from benchmarks.peers.report import Race, Report
from purefit.translation import PRESETS, Corpus

OURS = ("purefit",)


@dataclass
class Bench:
    report: Report
    data: Path
    fashion: Path
    run: Path | None
    device: str
    rounds: int
    compile_times: bool
    chosen: tuple[str, ...]

    def files(self, corpus: str, part: str = "train") -> tuple[Path, Path]:
        return self.data / corpus / f"{part}.en", self.data / corpus / f"{part}.de"

    @property
    def precisions(self) -> list[str]:
        return sorted({"fp32", pf.fastest_precision(self.device)})

    def tasks(self) -> Iterator[tuple[str, models.Task, str]]:
        """The stock models that were asked for, each with the precision that all its contestants have."""
        for name in self.chosen or models.TASKS:
            precision = "fp32" if name in ("LSTM", "MLP") else pf.fastest_precision(self.device)
            yield name, (models.TASKS | models.OTHERS)[name], precision

    def race(self, title, unit, contestants, flops=None, *, learns=True, cold=False) -> Race:
        options = {"compile_times": cold and self.compile_times, "together": self.device != "cpu"}
        race = Race(title, unit, turns.race(contestants, self.rounds, **options), flops)
        if learns:
            race.require_learning()
        self.report.races.append(race)
        return race

    def train(self, title, config, corpus, steps, precisions) -> Race:
        contestants = training.contestants(config, Corpus(self.files(corpus)), self.device, steps, precisions)
        return self.race(title, "target tokens", contestants, training.flops_per_token(config))


def lead(race: Race, *words: str, but: tuple[str, ...] = ()) -> float:
    """How many times as fast ours is as the fastest peer with `words` in its name."""
    return race.best("purefit").rate / race.best(*words, but=OURS + but).rate


def quick(bench: Bench) -> None:
    entered = dict.fromkeys(["purefit", "eager", "compiled", "Flax"], bench.precisions)
    race = bench.train("Transformer, quick preset", PRESETS["multi30k-quick"], "multi30k", 10, entered)
    bench.report.at_least("quick preset, over the fastest peer", lead(race), 3)
    in_fp32 = race.best("purefit", "fp32").rate / race.best("fp32", but=OURS).rate
    bench.report.at_least("quick preset, the same in fp32 alone", in_fp32, 1.3)


def base(bench: Bench) -> None:
    config = dataclasses.replace(PRESETS["wmt14-base"], batch_tokens=2048, micro_batch_tokens=None)
    fastest, both = [pf.fastest_precision("cpu")], bench.precisions
    entered = {"purefit": fastest, "eager": both, "compiled": fastest, "Flax": both}
    race = bench.train("Transformer-base", config, "news", 1, entered)
    bench.report.at_least("Transformer-base, over the fastest peer", lead(race), 1.6)
    least = min(one.memory for one in race.results if "eager" in one.name)
    bench.report.at_most("Transformer-base, memory of eager's", race.best("purefit").memory / least, 1)


def mlp(bench: Bench) -> None:
    task, names = (
        fitting.points(32_000, epochs=100),
        ["purefit", "purefit, pf.scan", "Poutyne", "Lightning", "hand loop", "jax.jit", "jax.lax.scan"],
    )
    race = bench.race(
        "fit, MLP", "examples", fitting.contestants(task, names, ["fp32"]), fitting.flops_per_example(task)
    )
    fit, scan = race.best("purefit", but=("scan",)).rate, race.best("pf.scan").rate
    bench.report.at_least("`fit` of an MLP, over Poutyne", fit / race.best("Poutyne").rate, 10)
    bench.report.at_least("`fit` of an MLP, over `jax.lax.scan`", fit / race.best("lax.scan").rate, 1)
    bench.report.at_least("`pf.scan` of an MLP, over `jax.lax.scan`", scan / race.best("lax.scan").rate, 1)


def sweep(bench: Bench) -> None:
    race = bench.race("32 seeds", "steps", sweeps.contestants())
    bench.report.at_least("a sweep, over compiled runs in turn", lead(race, "in turn"), 15)
    bench.report.at_least("a sweep, over `jax.vmap`", lead(race, "jax.vmap"), 1)


def cnn(bench: Bench) -> None:
    task = fitting.fashion(bench.fashion)
    contestants = fitting.contestants(
        task, ["purefit", "Poutyne", "Lightning", "hand loop"], bench.precisions
    )
    contestants += fitting.contestants(task, ["torch.compile loop"], [pf.fastest_precision("cpu")])
    race = bench.race("fit, CNN", "images", contestants, fitting.flops_per_example(task))
    bench.report.at_least(
        "`fit` of a CNN, over Poutyne, Lightning and a hand loop", lead(race, but=("compile",)), 1.2
    )
    in_fp32 = race.best("purefit", "fp32").rate / race.best("fp32", but=(*OURS, "compile")).rate
    bench.report.at_least("`fit` of a CNN, the same in fp32 alone", in_fp32, 1.2)


def short(bench: Bench) -> None:
    race = bench.race(
        "a short fit", "calls", fitting.short_contestants(fitting.points(800, epochs=5)), learns=False
    )
    bench.report.at_least("a short `fit` of an MLP 20-64-5, over Poutyne", lead(race), 1)
    for name, task, _ in bench.tasks():
        for (job, kind, peer), ratio in short_jobs.leads(
            task, bench.rounds, with_poutyne=name == "MLP"
        ).items():
            target = 1 if peer == "Poutyne" else 0.7 if name == "MLP" else 0.9
            bench.report.at_least(f"{name}, a short `{job}` on {kind}, over {peer}", ratio, target)


def stock_models(bench: Bench) -> None:
    leads = {}
    for name, task, precision in bench.tasks():
        race = bench.race(name, "steps", model_training.contestants(task, precision, bench.device), cold=True)
        leads[name] = lead(race)
        bench.report.at_least(f"{name}, over the faster peer", leads[name], 1.1)
        if bench.compile_times:
            cold = race.best("purefit").cold / race.best("torch.compile").cold
            bench.report.at_most(f"{name}, cold start, of `torch.compile`'s", cold, 1)
    if leads.keys() >= models.TASKS.keys():
        mean = statistics.geometric_mean(map(leads.get, models.TASKS))
        bench.report.at_least("the six models, geometric mean", mean, 1.5)


def padded(bench: Bench) -> None:
    for name, task, precision in bench.tasks():
        if name in ("BERT", "Llama"):
            contestants = model_training.contestants(task, precision, bench.device, pads=True)
            race = bench.race(
                f"{name}, padded", "steps", contestants, learns=False
            )  # each turn has other data
            bench.report.at_least(f"{name}, padded, over the faster peer", lead(race), 1.3)


def inference(bench: Bench) -> None:
    for name, task, precision in bench.tasks():
        for job in ("evaluate", "predict"):
            contestants = model_inference.contestants(
                task, precision, bench.device, predicts=job == "predict"
            )
            race = bench.race(f"{name}, {job}", "batches", contestants, learns=False)
            bench.report.at_least(f"{name}, `{job}`, over the faster peer", lead(race), 1.2)


def _search(bench: Bench, title: str, *, base: bool, one_by_one: bool) -> Race:
    if bench.run is None:  # it serves the later rows too
        bench.run = Path(tempfile.mkdtemp())
        atexit.register(shutil.rmtree, bench.run)
        subprocess.run(commands.train_command(bench.files("multi30k"), bench.run, bench.device), check=True)
    job = search.Job(bench.run, bench.files("multi30k", "val")[0], base, one_by_one)
    race = bench.race(title, "sentences", search.contestants(job), learns=False)
    for precision, target in (("fp32", 1.1), ("int8", 0.95)):
        ratio = race.best("purefit", precision).rate / race.best("CTranslate2", precision).rate
        bench.report.at_least(f"{title}, over CTranslate2, both in {precision}", ratio, target)
    return race


def beam(bench: Bench) -> None:
    race = _search(bench, "beam 4, quick model", base=False, one_by_one=False)
    ratio = race.best("purefit", "fp32").rate / race.best("no cache").rate
    bench.report.at_least("beam 4, over a search without a cache", ratio, 10)
    exact, rounded = search.bleu_by_precision(bench.run, bench.files("multi30k", "val"))
    bench.report.at_most(f"BLEU that int8 loses on val, from {exact:.2f}", exact - rounded, 0.3, "")


def line(bench: Bench) -> None:
    _search(bench, "one line, quick model", base=False, one_by_one=True)


def beam_base(bench: Bench) -> None:
    _search(bench, "beam 4, base size", base=True, one_by_one=False)


def line_base(bench: Bench) -> None:
    _search(bench, "one line, base size", base=True, one_by_one=True)


def start(bench: Bench) -> None:
    usual, deep = (commands.first_step_seconds(bench.files("multi30k"), bench.device, n) for n in (3, 6))
    for place, (name, limit) in enumerate([("cold", 60), ("cached", 10)]):
        bench.report.at_most(f"time to the first step, {name}", usual[place], limit, " s")
        bench.report.at_most(f"the same with 6+6 layers, {name}", deep[place] / usual[place], 1.5)


def gpu_base(bench: Bench) -> None:
    entered = {**{kind: ["bf16"] for kind in ("purefit", "eager", "compiled", "Flax")}, "notebook": ["fp32"]}
    race = bench.train("Transformer-base", PRESETS["wmt14-base"], "news", 3, entered)
    bench.report.at_least("Transformer-base, over the fastest peer", lead(race), 1.3)
    share = 100 * bench.report.share(race, race.best("purefit"))
    bench.report.at_least("Transformer-base, of the bf16 matrix rate", share, 35, "%")
    bench.report.at_least("Transformer-base, over a notebook's loop", lead(race, "notebook"), 20)


def gpu_multi30k(bench: Bench) -> None:
    entered = {kind: ["bf16"] for kind in ("purefit", "eager", "compiled", "Flax")}
    for name in ("multi30k-quick", "multi30k"):
        race = bench.train(name, PRESETS[name], "multi30k", 20, entered)
        bench.report.at_least(f"`{name}`, over eager", lead(race, "eager"), 3)
        bench.report.at_least(f"`{name}`, over the fastest peer", lead(race), 1.2)


def repeat(bench: Bench) -> None:
    same = commands.runs_repeat(bench.files("multi30k"), bench.device)
    bench.report.holds("two seeded runs and a resumed one have the same bits", same)


CPU_ROWS = {row.__name__: row for row in (quick, base, mlp, sweep, cnn, short, beam, line, start)}
CPU_ROWS |= {"beam-base": beam_base, "line-base": line_base}
CPU_ROWS |= {"models": stock_models, "padded": padded, "inference": inference}
GPU_ROWS = {"base": gpu_base, "multi30k": gpu_multi30k, "repeat": repeat}
