"""What a benchmark found, as plain data and as tables."""

import io
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from rich.console import Console, Group
from rich.table import Table
from rich.text import Text

from purefit._internal.text import printable
from purefit.errors import UnknownNameError


@dataclass(frozen=True)
class Kernel:
    """All runs of one kernel in the profiled call. `share` is its fraction of all kernels' time."""

    name: str
    calls: int
    seconds: float
    share: float


@dataclass(frozen=True)
class Measurement:
    """One variant's figures. Times are in seconds, and what was not measured is `None`.

    Attributes:
        first_call: The whole first call, compiling included.
        times: The time of one call, in each round.
        calls: The calls in a round.
        peak_memory: The most bytes of tensors that one call held at once, beyond those it started with.
        flops: The floating-point operations in one call.
        kernels: Costliest first.
    """

    name: str
    first_call: float
    times: tuple[float, ...]
    calls: int
    peak_memory: int | None = None
    flops: float | None = None
    kernels: tuple[Kernel, ...] = ()

    @property
    def median(self) -> float:
        return statistics.median(self.times)

    @property
    def spread(self) -> float:
        """The distance between the quartiles of `times`, which a few disturbed rounds do not move."""
        if len(self.times) < 2:
            return 0.0
        low, _, high = statistics.quantiles(self.times, method="inclusive")
        return high - low

    @property
    def compile_time(self) -> float:
        """How much longer the first call took than a steady one."""
        return max(self.first_call - self.median, 0.0)

    @property
    def flops_per_second(self) -> float | None:
        return None if self.flops is None or not self.median else self.flops / self.median

    def __str__(self) -> str:
        return str(Benchmark((self,)))

    def __rich__(self) -> Group:
        return Benchmark((self,)).__rich__()


@dataclass(frozen=True)
class Benchmark:
    """The variants' measurements, by name or by position. `print` and `rich.print` show them as tables."""

    measurements: tuple[Measurement, ...]

    def __getitem__(self, which: str | int) -> Measurement:
        if isinstance(which, int):
            return self.measurements[which]
        for measurement in self:
            if measurement.name == which:
                return measurement
        raise UnknownNameError(f"no variant is called {which!r}; there are {[one.name for one in self]}")

    def __iter__(self) -> Iterator[Measurement]:
        return iter(self.measurements)

    def __len__(self) -> int:
        return len(self.measurements)

    def speedup(self, which: str | int, over: str | int = 0) -> float:
        """How many times as fast one variant is as another, by their medians."""
        return self[over].median / self[which].median if self[which].median else float("nan")

    def table(self) -> Table:
        """A row for each variant, with its speed-up over the first. A column with no figure is left out."""
        columns = {
            "compile": [_seconds(one.compile_time) for one in self],
            "median": [_seconds(one.median) for one in self],
            "spread": [_seconds(one.spread) if len(one.times) > 1 else "" for one in self],
            "speed-up": [f"{self.speedup(i):.2f}x" if len(self) > 1 else "" for i in range(len(self))],
            "peak memory": [_scaled(one.peak_memory, 1024, ("B", "KiB", "MiB", "GiB")) for one in self],
            "FLOP/s": [_scaled(one.flops_per_second, 1000, ("", "k", "M", "G", "T", "P")) for one in self],
        }
        columns = {title: cells for title, cells in columns.items() if any(cells)}
        table = Table(box=None, pad_edge=False)
        table.add_column("variant", overflow="fold")
        for title in columns:
            table.add_column(title, justify="right", no_wrap=True)
        for one, *cells in zip(self, *columns.values(), strict=True):
            table.add_row(Text(printable(one.name)), *(cell or "-" for cell in cells))
        return table

    def kernel_table(self, top: int = 3) -> Table:
        """Each variant's `top` costliest kernels."""
        table = Table(box=None, pad_edge=False)
        table.add_column("variant", overflow="fold")
        table.add_column("kernel", overflow="fold", max_width=60)
        for title in ("calls", "time", "share"):
            table.add_column(title, justify="right", no_wrap=True)
        for one in self:
            for rank, kernel in enumerate(one.kernels[:top]):
                names = Text("" if rank else printable(one.name)), Text(printable(kernel.name))
                table.add_row(*names, f"{kernel.calls:,}", _seconds(kernel.seconds), f"{kernel.share:.0%}")
        return table

    def __rich__(self) -> Group:
        profiled = any(one.kernels for one in self)
        return Group(self.table(), "", self.kernel_table()) if profiled else Group(self.table())

    def __str__(self) -> str:
        text = io.StringIO()
        Console(file=text, width=120, color_system=None, force_jupyter=False).print(self)
        return text.getvalue().rstrip("\n")


def _seconds(value: float) -> str:
    return _scaled(value * 1e9, 1000, ("ns", "µs", "ms", "s")) if value else "0"


def _scaled(value: float | None, base: int, units: Sequence[str]) -> str:
    """Three figures, in the largest unit that leaves at least 1."""
    if value is None:
        return ""
    power = 0
    while value >= base - 0.5 and power < len(units) - 1:
        value, power = value / base, power + 1
    decimals = 0 if value >= 99.95 or not power else 1 if value >= 9.995 else 2
    return f"{value:.{decimals}f} {units[power]}".rstrip()
