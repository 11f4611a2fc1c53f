"""Finding the program for a call, or making one. A program is reused only for what it was traced with."""

import hashlib
import re
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from purefit._internal import torch_private
from purefit._internal.reads import PLAIN
from purefit.compiler import arguments, graphs, rules, sizes, varying
from purefit.compiler.arguments import Call, Flat
from purefit.compiler.cpu import libraries, substitutes, tiling
from purefit.compiler.cpu import rules as cpu_rules
from purefit.compiler.executable import Executable
from purefit.compiler.fakes import UntraceableError
from purefit.compiler.lowering import Options
from purefit.compiler.outcomes import MOST_ARGUMENT_VALUES, Account
from purefit.compiler.program import Passes, Program, make_program
from purefit.compiler.running import CheckFailedError
from purefit.compiler.tracing import NeedsPythonError
from purefit.errors import RecompileError

_FEW_SHAPES, _REMEMBERED_SHAPES = 8, 256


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
class _Shape:
    """What is known for one signature of the arguments.

    Attributes:
        axes: Those that get symbols, as `Varying` has them.
        shared: The programs with such symbols. Other shapes hold the same list.
        own: The programs for this shape alone.
    """

    axes: Mapping[int, Any]
    shared: list[_Variant]
    own: list[_Variant] = field(default_factory=list)
    eager: Eager | None = None

    def variants(self, given: Flat) -> list[_Variant]:
        if not self.shared:
            return self.own
        return [one for one in self.shared if one.executable.program.admits(given.tensors)] + self.own


@dataclass
class Dispatcher:
    """The programs of one function. With `donates`, it may write to the tensors of its first argument."""

    fn: Callable[..., Any]
    name: str  # that of a part of a jitted function, and empty for the whole
    options: Options
    known: dict[str, Any]
    donates: bool
    unrolls: bool = False  # whether loops that would stay in Python are traced too
    _shapes: dict[Any, _Shape] = field(default_factory=dict)
    _shared: dict[Any, list[_Variant]] = field(default_factory=dict)
    _latest: tuple[Any, Callable[..., bool], _Shape] | None = None
    _compiled_shapes: set[str] = field(default_factory=set)
    _obstacles: list[Eager] = field(default_factory=list)
    _wasted_traces: int = 0

    def __call__(
        self, call: Call, account: Account, run: Callable[[Executable, Flat], Any], calls: int = 1
    ) -> Any:
        """`run` of the right executable, or an `Eager`."""
        result = self._run(call, account, run)
        if isinstance(result, Eager) and result.cannot_build:
            account.cannot_compile(str(result.obstacle))
        if not isinstance(result, Eager) or result.obstacle:
            account.ran(result.obstacle if isinstance(result, Eager) else None, calls)
        return result

    def _run(self, call: Call, account: Account, run: Callable[[Executable, Flat], Any]) -> Any:
        if cause := account.abandoned():
            return Eager(cause)
        if len(self._obstacles) >= _FEW_SHAPES and not self._compiled_shapes:  # each try would cost a trace
            return self._obstacles[0]
        if (given := call.flat) is None:
            return Eager(f"its arguments cannot be taken apart: {call.fault}")
        if (shape := self._shape(given)).eager is not None:
            return shape.eager

        changed = "the way that it takes"
        for variant in shape.variants(given):
            if difference := variant.difference(given.values):
                changed = difference
            elif (result := self._try(variant, shape, given, account, run, changed)) is not None:
                return result[0]
        new = self._new_variant(given, shape, account, changed)
        if isinstance(new, Eager):
            return new
        return (self._try(new, shape, given, account, run, changed) or [Eager(None)])[0]

    def _shape(self, given: Flat) -> _Shape:
        # To build a signature takes longer than a small step, so torch first compares with the last call.
        form = given.structure, given.indices, arguments.settings()
        if (latest := self._latest) is not None and latest[0] == form and latest[1](*given.tensors):
            return latest[2]
        if (shape := self._shapes.pop(signature := given.signature(), None)) is None:
            found = self._varying(given)
            shape = _Shape(found.axes, self._shared.setdefault(found.signature, []) if found.axes else [])
        self._shapes[signature] = shape
        if len(self._shapes) > _REMEMBERED_SHAPES:
            del self._shapes[next(iter(self._shapes))]
        if all(map(arguments.is_dense, given.tensors)):
            self._latest = form, torch_private.same_layouts(given.tensors), shape
        return shape

    def _varying(self, given: Flat) -> varying.Varying:
        dynamic = self.options.dynamic if self.options.takes_symbols else False
        return varying.of(given, [] if dynamic is False else varying.batch_tensors(self.fn, given, dynamic))

    def _try(
        self, variant: _Variant, shape: _Shape, given: Flat, account: Account, run: Any, changed: str
    ) -> list[Any] | None:
        """The result in a list, or `None` if the function takes another way for these tensors."""
        if not account.admit(variant.digests, changed):
            return [Eager(account.abandoned())]
        program = variant.executable.program
        if program.writes_to_others:
            inputs = variant.executable.inputs(given.tensors)
            if len({x.untyped_storage() for x in inputs}) < len(inputs):
                return [Eager("it writes to an argument, and some of its tensors share their memory")]
        if program.symbols and (apart := [i for i in shape.axes if not given.tensors[i].is_contiguous()]):
            if program.writes_to_others:
                return [Eager("it writes to an argument, and a tensor whose shape varies is not contiguous")]
            given = given._replace(
                tensors=[x.contiguous() if i in apart else x for i, x in enumerate(given.tensors)]
            )
        try:
            return [run(variant.executable, given)]
        except CheckFailedError as error:
            return None if error.args[0] < program.branches else [Eager(None)]

    def _new_variant(self, given: Flat, shape: _Shape, account: Account, changed: str) -> _Variant | Eager:
        is_first = not shape.variants(given)
        try:
            if self.options.generates_code:
                libraries.require_compiler()
            program = self.trace(given, shape.axes)
            digests = _digests(program, given)
            others = shape.shared if program.symbols else shape.own
            if any(one.digests == digests for one in others):  # an object was replaced by an equal one
                self._note_wasted_trace(account, changed)
            if not (self._admit_shape(digests[0], account) and account.admit(digests, changed)):
                return Eager(account.abandoned())
            executable = Executable(program, self.options, self.known)
        except UntraceableError as error:
            eager = Eager(None if isinstance(error, NeedsPythonError) else str(error))
            if is_first:
                return self._keep(shape, eager)
            self._note_wasted_trace(account, changed)  # other Python values may still have a program
            return eager
        except libraries.BuildError as error:
            eager = Eager(str(error), cannot_build=True)
            return self._keep(shape, eager) if is_first else eager
        variant = _Variant(given.values, executable, digests)
        others[:] = [variant, *others[: _REMEMBERED_SHAPES if program.symbols else 2 * MOST_ARGUMENT_VALUES]]
        return variant

    def _keep(self, shape: _Shape, eager: Eager) -> Eager:
        shape.eager = eager
        self._obstacles = [*self._obstacles, eager][:_FEW_SHAPES]
        return eager

    def _admit_shape(self, digest: str, account: Account) -> bool:
        """Whether a program for these shapes may be compiled."""
        if digest in self._compiled_shapes:
            return True
        if self.options.dynamic:
            account.admit_shape(digest, _FEW_SHAPES)
        elif len(self._compiled_shapes) == _FEW_SHAPES:
            cause = f"a jitted function has been compiled for {_FEW_SHAPES} shapes, and now for another"
            if self.options.dynamic is False:
                raise RecompileError(f"{cause}. Pad batches to a few fixed shapes, or pass dynamic=True")
            warnings.warn(f"{cause}. To bound the compilations, pass dynamic=True to pf.jit", stacklevel=7)
        self._compiled_shapes.add(digest)
        return account.abandoned() is None

    def _note_wasted_trace(self, account: Account, changed: str) -> None:
        self._wasted_traces += 1
        if self._wasted_traces > MOST_ARGUMENT_VALUES:
            account.abandon(changed)

    def forget(self, eager: Eager) -> None:
        """The eager call has failed too, so the cause was a mistake, which a later call may not have."""
        self._obstacles = [one for one in self._obstacles if one is not eager]
        for shape in self._shapes.values():
            shape.eager = None if shape.eager is eager else shape.eager

    def _donated(self, given: Flat) -> int:
        return given.first_argument()[1] if self.donates else 0

    def trace(self, given: Flat, axes: Mapping[int, Any] | None = None) -> Program:
        """With symbols for `axes`, by default those that vary. If code cannot take those, with none."""
        if not self.options.generates_code:
            passes = Passes({}, {})
        elif all(x.is_cpu for x in given.tensors):
            passes = Passes(cpu_rules.RULES, substitutes.SUBSTITUTES, tiling.tiled)
        else:
            passes = Passes(rules.RULES, {})
        axes = self._varying(given).axes if axes is None else axes
        try:
            return make_program(self.fn, given, self._donated(given), passes, axes, unrolls=self.unrolls)
        except UntraceableError as error:
            if not axes or isinstance(error, NeedsPythonError):
                raise
            if self.options.dynamic:
                is_by_symbol = re.search("symbolic|SymInt", str(error))
                cause = "it cannot be traced for all lengths at once: " if is_by_symbol else ""
                raise UntraceableError(f"{cause}{error}") from None
        return self.trace(given, {})


def _digests(program: Program, given: Flat) -> tuple[str, str, str]:
    """Of the arguments' shapes, of their Python values, and of all other values that the program froze."""
    inputs = graphs.inputs_of(program.graph)[: len(given.tensors)]
    shapes = [(one.meta["layout"].shape, one.meta["layout"].dtype) for one in inputs]
    values = [x if isinstance(x, PLAIN) else type(x).__name__ for x in given.values]
    own = [x for index, x in enumerate(values) if index not in program.unread]
    others = graphs.digest(program.graph, program.guards.plain_values())[:12]
    return _digest([shapes, sorted(map(sizes.text, program.conditions))]), _digest(own), others


def _digest(values: Any) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()[:12]
