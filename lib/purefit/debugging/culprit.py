"""What a search for a non-finite value found."""

from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from purefit._internal.text import printable

Phase: TypeAlias = Literal["forward", "backward", "update"]


@dataclass(frozen=True)
class Culprit:
    """The operation at which a step's NaN or infinity began. It prints as a sentence.

    Attributes:
        operation: ATen's name for it. In the backward pass, that of the operation being differentiated.
        phase: "forward", "backward" or "update".
        problem: What it did, as in "made NaN from values between -2 and 3".
        module: The path of the innermost layer that was running, after the class of the whole module. In
            the update, that of the layer whose gradient it reads.
        layer: That layer's class.
        leaf: The path of the leaf of the state that it works on, such as a weight.
        line: The innermost `file:line` of your own code.
        source: The path of the leaf of the state or the batch that held NaN or infinity before the step,
            if that is where it came from.
    """

    operation: str
    phase: Phase
    problem: str = ""
    module: str | None = None
    layer: str | None = None
    leaf: str | None = None
    line: str | None = None
    source: str | None = None

    def __str__(self) -> str:
        phase = "update" if self.phase == "update" else f"{self.phase} pass"
        module = f" of {self.module} ({self.layer})" if self.module else ""
        leaf = f", working on {self.leaf}," if self.leaf and self.leaf != self.source else ""
        line = f" ({self.line})" if self.line else ""
        return printable(f"{self.operation} in the {phase}{module}{leaf} {self.problem}{line}")

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))  # for a notebook
