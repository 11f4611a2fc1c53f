"""How jitted functions have run so far. A run's checkpoints hold it, so that a resumed run decides alike."""

import copy
from contextvars import ContextVar
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from purefit.errors import RunFolderError
from purefit.losses import free_name

MOST_ARGUMENT_VALUES = 8  # programs for one shape that differ in the Python values among the arguments
MOST_OTHER_VALUES = 4  # programs for the same arguments that differ in what the function reads elsewhere
PATIENCE = 500  # past those limits, so many calls repay another program


class Outcomes:
    """While it is entered, jitted functions report to it. Otherwise each has one of its own."""

    def __init__(self, saved: dict[str, Any] | None = None) -> None:
        saved = copy.deepcopy(saved or {})
        self.compiled, self.eager = set[str](saved.get("compiled", ())), set[str](saved.get("eager", ()))
        self.due = self.compiled - self.eager  # those that have yet to compile in this start
        self.programs: dict[str, list[str]] = saved.get("programs", {})
        self.calls: dict[str, int] = saved.get("calls", {})  # since the function's last new program
        self.abandoned: dict[str, str] = saved.get("abandoned", {})
        self._names: WeakKeyDictionary[Any, str] = WeakKeyDictionary()

    def __enter__(self) -> None:
        self._token = _listening.set(self)

    def __exit__(self, *error: object) -> None:
        _listening.reset(self._token)

    def state_dict(self) -> dict[str, Any]:
        history = {"programs": self.programs, "calls": self.calls, "abandoned": self.abandoned}
        return {**self.kinds(), **copy.deepcopy(history)}

    def kinds(self) -> dict[str, list[str]]:
        """The names of the functions that have run compiled, and of those that have run eagerly."""
        return {"compiled": sorted(self.compiled), "eager": sorted(self.eager)}

    def account(self, jitted: Any, name: str, part: str) -> "Account":
        """That of a jitted function's `part`. Functions of one `name` are numbered by their first calls."""
        if (whole := self._names.get(jitted)) is None:
            whole = self._names[jitted] = free_name(name, list(self._names.values()))
        return Account(self, f"{whole}/{part}" if part else whole, whole)


class Account(NamedTuple):
    """The outcomes of one function, which is a jitted one or a part of the jitted function `whole`."""

    outcomes: Outcomes
    name: str
    whole: str

    def ran(self, obstacle: str | None, calls: int) -> None:
        """The function has run compiled or, because of `obstacle`, eagerly."""
        outcomes = self.outcomes
        (outcomes.compiled if obstacle is None else outcomes.eager).add(self.name)
        outcomes.calls[self.name] = outcomes.calls.get(self.name, 0) + calls
        outcomes.due.discard(self.name)

    def cannot_compile(self, obstacle: str) -> None:
        """The fault lies with this machine, and not with the function."""
        if self.name in self.outcomes.due:
            raise RunFolderError(
                f"this run was compiled, and cannot be here: {obstacle}. Eager code rounds differently, so "
                "the run would end on other bits. Mend that or, to go on eagerly, pass compile=False to fit, "
                "pass --no-compile to `purefit train`, or leave out pf.jit"
            )

    def abandoned(self) -> str | None:
        """Why the function runs eagerly for good, if it does."""
        return self.outcomes.abandoned.get(self.name)

    def abandon(self, changed: str) -> None:
        self.outcomes.abandoned[self.name] = (
            f"{changed} keeps changing, and each value needs a program of its own. To stay compiled, make it "
            "a tensor, such as one of the buffers"
        )

    def admit_shape(self, digest: str, most: int) -> None:
        """Count one more program for other shapes. If it is one too many, the function is abandoned."""
        known = self.outcomes.programs.setdefault(self.name, [])
        known += [] if digest in known else [digest]
        if len(known) > most:
            self.outcomes.abandoned[self.name] = (
                "its code depends on the lengths of the batch's axes, as a loop over one does, and each "
                "length needs a program of its own"
            )

    def admit(self, digests: tuple[str, str, str], changed: str) -> bool:
        """Whether a program may run. If it is one too many, the function is abandoned for what `changed`.

        `digests` are those of the arguments' shapes, of their Python values, and of all other values.
        """
        outcomes, (shapes, arguments, others) = self.outcomes, digests
        by_arguments = outcomes.programs.setdefault(f"{self.name} {shapes}", [])
        by_others = outcomes.programs.setdefault(f"{self.name} {shapes} {arguments}", [])
        if others not in by_others:
            seen, most = (by_others, MOST_OTHER_VALUES) if by_others else (by_arguments, MOST_ARGUMENT_VALUES)
            # Once a function is abandoned, its parts are tried, and one of them reads the same value.
            most = 1 if self.whole in outcomes.abandoned else most
            if len(seen) >= most and outcomes.calls.get(self.name, 0) < PATIENCE:
                self.abandon(changed)
            else:
                by_arguments += [] if by_others else [arguments]
                by_others.append(others)
                outcomes.calls[self.name] = 0
        return self.abandoned() is None


_listening: ContextVar[Outcomes | None] = ContextVar("outcomes", default=None)


def listening() -> Outcomes | None:
    return _listening.get()
