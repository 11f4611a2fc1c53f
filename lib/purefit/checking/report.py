"""What a check found."""

from dataclasses import dataclass, fields
from typing import Any

from purefit._internal.text import printable

_SHOWN = 3


@dataclass(frozen=True)
class Fault:
    """One way in which a step breaks a property.

    Attributes:
        subject: The path of a leaf or a variable, as in `state.params.bias`, or the name of a generator.
        problem: What is wrong with it.
        line: The `file:line` that is to blame, where that is known.
    """

    subject: str
    problem: str
    line: str | None = None

    def __str__(self) -> str:
        return printable(f"{self.subject} {self.problem}" + (f" ({self.line})" if self.line else ""))


@dataclass(frozen=True)
class Verdict:
    """True if the property was checked and holds. `unchecked` says why it could not be checked."""

    faults: tuple[Fault, ...] = ()
    unchecked: str | None = None

    def __bool__(self) -> bool:
        return not self.faults and self.unchecked is None

    def __str__(self) -> str:
        if not self.faults:
            return f"not checked: {self.unchecked}" if self.unchecked else "yes"
        more = [f"and {len(self.faults) - _SHOWN} more"] if len(self.faults) > _SHOWN else []
        return "NO: " + "\n    ".join([*map(str, self.faults[:_SHOWN]), *more])


@dataclass(frozen=True)
class Report:
    """A verdict on each property of a step. It is true if all hold, and prints as a list of them."""

    pure: Verdict
    repeatable: Verdict
    keeps_form: Verdict
    one_graph: Verdict
    same_compiled: Verdict

    def __bool__(self) -> bool:
        return all(getattr(self, field.name) for field in fields(self))

    def __str__(self) -> str:
        rows = ((field.name.replace("_", " "), str(getattr(self, field.name))) for field in fields(self))
        return "\n".join(f"{title:15}" + text.replace("\n", "\n" + " " * 15) for title, text in rows)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))  # for a notebook
