"""The results as one Markdown table, one list of targets, and one chart."""

from dataclasses import dataclass, field
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.peers.turns import Result

TIMES = "\N{MULTIPLICATION SIGN}"


@dataclass
class Race:
    title: str
    unit: str
    results: list[Result]
    flops: float | None = None  # for one unit

    def best(self, *words: str, but: tuple[str, ...] = ()) -> Result:
        """The fastest whose name has all of `words`, and none of `but`."""
        fitting = [x for x in self.results if all(word in x.name for word in words)]
        return max((x for x in fitting if not any(word in x.name for word in but)), key=lambda x: x.rate)

    def require_learning(self) -> None:
        """Each loss must fall by at least half as much as ours, or that contestant does other work."""
        falls = {x.name: x.losses[0] - x.losses[-1] for x in self.results}
        ours = falls[self.best("purefit").name]
        assert ours > 0 and all(fall >= ours / 2 for fall in falls.values()), (
            f"{self.title}: losses fell by {falls}"
        )


@dataclass
class Report:
    machine: str
    matrix_rates: dict[str, float]  # FLOP/s by precision
    races: list[Race] = field(default_factory=list)
    targets: list[list[str]] = field(default_factory=list)

    def at_least(self, what: str, measured: float, target: float, unit: str = TIMES) -> None:
        self.targets.append(
            [what, f"{measured:.2f}{unit}", f"at least {target:g}{unit}", _met(measured >= target)]
        )

    def at_most(self, what: str, measured: float, target: float, unit: str = TIMES) -> None:
        self.targets.append(
            [what, f"{measured:.2f}{unit}", f"at most {target:g}{unit}", _met(measured <= target)]
        )

    def holds(self, what: str, measured: bool) -> None:
        self.targets.append([what, str(measured).lower(), "true", _met(measured)])

    def share(self, race: Race, result: Result) -> float | None:
        return race.flops and race.flops * result.rate / self.matrix_rates[result.precision]

    def markdown(self) -> str:
        rates = ", ".join(f"{rate / 1e9:,.0f} GFLOP/s in {name}" for name, rate in self.matrix_rates.items())
        header = [
            "work",
            "by",
            "a second, median (range)",
            "compiling cold, cached",
            "peak memory",
            "of the matrix rate",
            "loss",
        ]
        rows = [
            [f"{race.title} ({race.unit})" if result is race.results[0] else "", *self._cells(race, result)]
            for race in self.races
            for result in race.results
        ]
        tables = _table(["what", "measured", "target", "met"], self.targets), _table(header, rows)
        return "\n\n".join([f"{self.machine}. Matrix products run at {rates}.", *tables]) + "\n"

    def _cells(self, race: Race, one: Result) -> list[str]:
        digits, share = 0 if one.rate >= 100 else 1, self.share(race, one)
        return [
            one.name,
            "{:,.{n}f} ({:,.{n}f} to {:,.{n}f})".format(one.rate, min(one.rates), max(one.rates), n=digits),
            "" if one.cold is None else f"{one.cold:.0f} s, {one.cached:.0f} s",
            f"{one.memory / 1e9:.2f} GB",
            f"{share:.0%}" if share else "",
            f"{one.losses[0]:.2f} to {one.losses[-1]:.2f}" if len(set(one.losses)) > 1 else "",
        ]

    def write(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "table.md").write_text(self.markdown(), encoding="utf-8")
        if self.races:
            self._chart().savefig(folder / "chart.png", dpi=90)

    def _chart(self) -> Figure:
        """Each library at its fastest precision."""
        panels = {}
        for race in self.races:
            by_speed = sorted(race.results, key=lambda one: one.rate)
            fastest = {one.name.removesuffix(f", {one.precision}"): one for one in by_speed}
            panels[f"{race.title}, {race.unit} a second"] = sorted(fastest.values(), key=lambda one: one.rate)
        rows = -(-len(panels) // 2)
        figure = Figure((11, 1.9 * rows), layout="constrained")
        for place, (title, results) in enumerate(panels.items(), 1):
            axes = figure.add_subplot(rows, 2, place)
            colours = ["#0b6e99" if one.name.startswith("purefit") else "#b4b4b4" for one in results]
            bars = axes.barh([one.name for one in results], [one.rate for one in results], color=colours)
            axes.bar_label(bars, [f"{one.rate:,.0f}" for one in results], padding=3)
            axes.set(xticks=[], xmargin=0.2)
            axes.set_title(title, loc="right", fontsize=10, fontweight="bold")
            axes.spines[["top", "right", "bottom"]].set_visible(False)
        return figure


def _met(met: bool) -> str:
    return "yes" if met else "**no**"


def _table(header: list[str], rows: list[list[str]]) -> str:
    lines = ["| " + " | ".join(row) + " |" for row in [header, *rows]]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])
