"""Finding the program for a call, or making one. A program is reused only for what it was traced with."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from purefit._internal.reads import PLAIN
from purefit.compiler import arguments, graphs, rules
from purefit.compiler.arguments import Flat
from purefit.compiler.cpu import libraries, substitutes
from purefit.compiler.cpu import rules as cpu_rules
from purefit.compiler.executable import Executable
from purefit.compiler.fakes import UntraceableError
from purefit.compiler.lowering import Options
from purefit.compiler.outcomes import MOST_ARGUMENT_VALUES, Account
from purefit.compiler.program import Program, make_program
from purefit.compiler.running import CheckFailedError
from purefit.compiler.tracing import NeedsPythonError
from purefit.errors import RecompileError

_MOST_SHAPES = 8


class Eager(NamedTuple):
    """The answer for a call that must run as Python. Without an `obstacle`, that is no loss."""

    obstacle: str | None
    cannot_build: bool = False  # the obstacle is this machine's, and not the function's


class _Variant(NamedTuple):
    values: list[Any]
    executable: Executable
    digests: tuple[str, str, str]

    def difference(self, values: list[Any]) -> str | None:
        """What keeps it from serving a call with these Python values among its arguments."""
        program = self.executable.program
        if program.unread:
            values = [self.values[index] if index in program.unread else x for index, x in enumerate(values)]
        if not arguments.same_values(self.values, values):
            return "a Python value among its arguments"
        return program.guards.changed()


@dataclass
class Dispatcher:
    """The programs of one function. With `donates`, it may write to the tensors of its first argument."""

    fn: Callable[..., Any]
    name: str  # that of a part of a jitted function, and empty for the whole
    options: Options
    known: dict[str, Any]
    donates: bool
    unrolls: bool = False  # whether loops that would stay in Python are traced too
    _variants: dict[Any, list[_Variant]] = field(default_factory=dict)
    _eager: dict[Any, Eager] = field(default_factory=dict)
    _wasted_traces: int = 0

    def __call__(
        self,
        args: Any,
        kwargs: Any,
        account: Account,
        run: Callable[[Executable, Flat], Any],
        calls: int = 1,
    ) -> Any:
        """`run` of the right executable, or an `Eager`."""
        result = self._run(args, kwargs, account, run)
        if isinstance(result, Eager) and result.cannot_build:
            account.cannot_compile(str(result.obstacle))
        if not isinstance(result, Eager) or result.obstacle:
            account.ran(result.obstacle if isinstance(result, Eager) else None, calls)
        return result

    def _run(self, args: Any, kwargs: Any, account: Account, run: Callable[[Executable, Flat], Any]) -> Any:
        if cause := account.abandoned():
            return Eager(cause)
        if len(self._eager) >= _MOST_SHAPES and not self._variants:  # each try would cost a trace
            return next(iter(self._eager.values()))
        try:
            given = arguments.flatten((args, kwargs))
        except (RecursionError, TypeError) as error:
            return Eager(f"its arguments cannot be taken apart: {error}")
        if (
            variants := self._variants.get(signature := given.signature())
        ) is None and signature in self._eager:
            return self._eager[signature]

        changed = "the way that it takes"
        for variant in variants or ():
            if difference := variant.difference(given.values):
                changed = difference
            elif (result := self._try(variant, given, account, run, changed)) is not None:
                return result[0]
        new = self._new_variant(given, signature, account, changed)
        if isinstance(new, Eager):
            return new
        return (self._try(new, given, account, run, changed) or [Eager(None)])[0]

    def _try(
        self, variant: _Variant, given: Flat, account: Account, run: Any, changed: str
    ) -> list[Any] | None:
        """The result in a list, or `None` if the function takes another way for these tensors."""
        if not account.admit(variant.digests, changed):
            return [Eager(account.abandoned())]
        if variant.executable.program.writes_to_others:
            inputs = variant.executable.inputs(given.tensors)
            if len({x.untyped_storage() for x in inputs}) < len(inputs):
                return [Eager("it writes to an argument, and some of its tensors share their memory")]
        try:
            return [run(variant.executable, given)]
        except CheckFailedError as error:
            return None if error.args[0] < variant.executable.program.branches else [Eager(None)]

    def _new_variant(self, given: Flat, signature: Any, account: Account, changed: str) -> _Variant | Eager:
        if signature not in self._variants and len(self._variants) >= _MOST_SHAPES:
            raise RecompileError(
                "a jitted function has been compiled for too many different arguments. Pad batches to a few "
                f"fixed shapes: there can be {_MOST_SHAPES}"
            )
        try:
            if self.options.generates_code:
                libraries.require_compiler()
            program = self.trace(given)
            values = [x if isinstance(x, PLAIN) else type(x).__name__ for x in given.values]
            shapes = _digest([(one.shape, one.dtype) for one in given.tensors])
            own = [x for index, x in enumerate(values) if index not in program.unread]
            digests = shapes, _digest(own), graphs.digest(program.graph, program.guards.plain_values())[:12]
            variants = self._variants.get(signature, [])
            if any(one.digests == digests for one in variants):  # an object was replaced by an equal one
                self._note_wasted_trace(account, changed)
            if not account.admit(digests, changed):
                return Eager(account.abandoned())
            executable = Executable(program, self.options, self.known)
        except UntraceableError as error:
            eager = Eager(None if isinstance(error, NeedsPythonError) else str(error))
            if signature not in self._variants:
                return self._eager.setdefault(signature, eager)
            self._note_wasted_trace(account, changed)  # other Python values may still have a program
            return eager
        except libraries.BuildError as error:
            return self._eager.setdefault(signature, Eager(str(error), cannot_build=True))
        variant = _Variant(given.values, executable, digests)
        self._variants[signature] = [variant, *variants[: 2 * MOST_ARGUMENT_VALUES]]
        return variant

    def _note_wasted_trace(self, account: Account, changed: str) -> None:
        self._wasted_traces += 1
        if self._wasted_traces > MOST_ARGUMENT_VALUES:
            account.abandon(changed)

    def forget(self, eager: Eager) -> None:
        """The eager call has failed too, so the cause was a mistake, which a later call may not have."""
        self._eager = {signature: one for signature, one in self._eager.items() if one is not eager}

    def _donated(self, given: Flat) -> int:
        if not self.donates:
            return 0
        return len(arguments.flatten(given.rebuild(given.tensors)[0][0]).tensors)

    def trace(self, given: Flat) -> Program:
        for_cpu = self.options.generates_code and all(x.is_cpu for x in given.tensors)
        return make_program(
            self.fn,
            given,
            donated=self._donated(given),
            rules=cpu_rules.RULES if for_cpu else rules.RULES if self.options.generates_code else {},
            substitutes=substitutes.SUBSTITUTES if for_cpu else {},
            unrolls=self.unrolls,
        )


def _digest(values: Any) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()[:12]
