"""`pf.jit` and `pf.trace`."""

import functools
import operator
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ParamSpec, TypeVar

import torch

from purefit._internal import autograd, interception, nested, torch_private
from purefit.compiler import arguments, donation, outcomes, scanning
from purefit.compiler.arguments import Call
from purefit.compiler.cpu import libraries
from purefit.compiler.determinism import deterministic_kernels
from purefit.compiler.dispatch import Dispatcher, Eager
from purefit.compiler.fakes import UntraceableError
from purefit.compiler.lowering import Options
from purefit.compiler.program import Program
from purefit.errors import ConfigError, EagerWarning, TransformError
from purefit.step import TrainState, TrainStep
from purefit.tree import Tree

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_MOST_PARTS = 64  # more come from functions that are made anew in each call
_requires_grad = operator.attrgetter("requires_grad")


def jit(
    fn: Callable[Arguments, Result],
    donate: bool = False,
    *,
    dynamic: bool | None = None,
    by_layer: bool | None = None,
    deterministic: bool = True,
    backend: str | Callable[..., Any] = "inductor",
) -> Callable[Arguments, Result]:
    """Compile a function. Its results are those of eager code up to rounding, and repeat to the bit.

    `fn` is traced for the shapes of its arguments, and again if a Python value that it reads changes.
    An accumulating step becomes one micro-step and one update, whatever the number of micro-batches. What
    cannot be compiled runs eagerly, with one `EagerWarning` that says why. No global setting changes.

    Args:
        fn: A pure function of trees of tensors.
        donate: Write the new state over the old. `fn` takes the state first, and returns the new one alone
            or first in a tuple. A state that was passed in either keeps its values or raises `DonatedError`.
        dynamic: True makes one program for all lengths of the batch's axes, and False one for each shape,
            up to eight. By default, true on the CPU for a batch that holds a matrix of integers or booleans.
        by_layer: True compiles the regions between library calls, and equal ones once, so that depth adds
            little time. False compiles the whole program at once. By default, true for Inductor alone.
        deterministic: False allows kernels whose results vary from run to run.
        backend: A `torch.compile` backend. "aot_eager" traces the same program but generates no code.
    """
    is_known = callable(backend) or backend in ("inductor", "eager", "aot_eager")  # listing imports Dynamo
    if not is_known and backend not in torch.compiler.list_backends(exclude_tags=()):
        raise ConfigError(f"backend must be one of torch.compile's, such as 'aot_eager', not {backend!r}")
    return Jitted(fn, donate, Options(by_layer, deterministic, backend, dynamic))


def trace(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Program:
    """The program that `pf.jit` would run for these arguments, to print or inspect. Nothing is compiled.

    It raises `TransformError`, with the cause, for a function that cannot be one program.

    >>> trace(lambda x: (x @ x).relu(), torch.ones(512, 512, dtype=torch.float64))
    %0: float64[512, 512] = input
    %1: float64[512, 512] = aten.mm.default(%0, %0)
    %2: float64[512, 512] = aten.relu.default(%1)
    return [%2]
    """
    jitted = fn if isinstance(fn, Jitted) else Jitted(fn, False, Options(dynamic=None))
    dispatcher = Dispatcher(jitted.whole, "", jitted.options, {}, jitted.donates, unrolls=True)
    try:
        with jitted.kernels():
            return dispatcher.trace(arguments.flatten((args, kwargs)))
    except UntraceableError as error:
        obstacle = str(error)
    raise TransformError(f"the function cannot be traced: {obstacle}")


def eagerly() -> AbstractContextManager[None]:
    """Within it, jitted functions run as the plain functions that they were made of."""
    return interception.intercepted_by(lambda fn, args, kwargs: fn(*args, **kwargs))


class Jitted:
    """A jitted function. Where it cannot be one program, it runs as Python, and its parts are programs.

    Attributes:
        obstacle: Why a part of it has run eagerly, if one has.
    """

    def __init__(self, fn: Callable[..., Any], donate: bool, options: Options) -> None:
        functools.update_wrapper(self, fn, updated=())
        self.fn, self.donates, self.options = fn, donate, options
        self.whole = donation.in_place(fn) if donate else fn
        self.obstacle: str | None = None
        self._name = _name_of(fn) + " for any shape" * bool(options.dynamic)
        self._known: dict[str, Any] = {}
        self._outcomes = outcomes.Outcomes()
        self._main = Dispatcher(self.whole, "", options, self._known, donate)
        self._parts: dict[tuple[Callable[..., Any], bool], Dispatcher] = {}

    def __get__(self, owner: Any, kind: Any = None) -> Any:
        return self if owner is None else functools.partial(self, owner)

    def kernels(self) -> AbstractContextManager[None]:
        return deterministic_kernels() if self.options.deterministic else nullcontext()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not _may_compile():
            return self.fn(*args, **kwargs)
        with self.kernels():
            if self.donates:
                return donation.call_donating(functools.partial(self._run, self._main), Call(args, kwargs))
            return self._run(self._main, Call(args, kwargs))

    def overwrite(self, state: Tree, *args: Any) -> Any:
        """What a donating function gives beside its state, for a caller who alone holds that state."""
        with self.kernels():
            if not _may_compile():
                return self.whole(state, *args)
            return self._run(self._main, Call((state, *args), {}))

    def scan(self, state: Tree, batches: Any) -> tuple[Tree, Any]:
        """See `pf.scan`."""
        if not _may_compile():
            return scanning.scan(self.fn, state, batches)
        with self.kernels():
            pure = self._part(self.fn, donates=False) if self.donates else self._main
            return self._scan(pure, self, state, batches)

    def _scan(self, dispatcher: Dispatcher, step: Any, state: Tree, batches: Any) -> tuple[Tree, Any]:
        if self.options.generates_code and scanning.is_small(state, batches):
            account, run = self._account(dispatcher), functools.partial(scanning.on_tape, batches=batches)
            result = dispatcher(Call((state, scanning.row(batches, 0)), {}), account, run, calls=0)
            if result is not None and not isinstance(result, Eager):
                account.ran(None, nested.row_counts(batches)[0])
                return result
        return scanning.loop(step, state, batches)

    def _account(self, dispatcher: Dispatcher) -> outcomes.Account:
        return (outcomes.listening() or self._outcomes).account(self, self._name, dispatcher.name)

    def _run(self, dispatcher: Dispatcher, call: Call) -> Any:
        result = dispatcher(call, self._account(dispatcher), _call)
        if not isinstance(result, Eager):
            return result
        # A step reads its state for the last time in the update, which may therefore write over it.
        is_whole = dispatcher is self._main
        is_step = isinstance(getattr(self.fn, "__self__", self.fn), TrainStep)
        spent = call.args[0] if is_whole and self.donates and is_step else None
        has_parts = is_whole or result.obstacle is None
        try:
            with interception.intercepted_by(_Parts(self, spent) if has_parts else None):
                value = dispatcher.fn(*call.args, **call.kwargs)  # a mistake in it now raises its own error
        except Exception:
            dispatcher.forget(result)
            raise
        if result.obstacle and self.obstacle is None:
            self.obstacle = result.obstacle
            _warn(result.obstacle)
        return value

    def _part(self, fn: Callable[..., Any], *, donates: bool) -> Dispatcher:
        if (fn, donates) not in self._parts:
            if len(self._parts) >= _MOST_PARTS:
                del self._parts[next(iter(self._parts))]
            name = _name_of(fn)
            whole = donation.in_place(fn) if donates else fn
            self._parts[fn, donates] = Dispatcher(whole, name, self.options, self._known, donates)
        return self._parts[fn, donates]

    def call_part(self, fn: Callable[..., Any], call: Call, *, consumes: bool) -> Any:
        # Autograd may have kept the old values for a gradient through the caller.
        if not consumes or call.flat is None or any(map(_requires_grad, call.flat.tensors)):
            return self._run(self._part(fn, donates=False), call)
        return call.args[0], *self._run(self._part(fn, donates=True), donation.apart_from_state(call))

    def scan_part(self, step: Callable[..., Any], state: Tree, batches: Any) -> tuple[Tree, Any]:
        dispatcher = self._part(step, donates=False)
        return self._scan(dispatcher, lambda *args: self._run(dispatcher, Call(args, {})), state, batches)


class _Parts:
    """The interceptor while a jitted function runs as Python. `spent` is a state that may be written over."""

    def __init__(self, jitted: Jitted, spent: Tree) -> None:
        self._jitted, self._spent = jitted, spent

    def __call__(self, fn: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if torch_private.inside_transform() or autograd.is_recording():
            return fn(*args, **kwargs)
        if fn is interception.call_part.__wrapped__:  # type: ignore[attr-defined]
            part, given, named = args
            consumes = kwargs.get("consumes", False) or self._is_spent(given[0])
            return self._jitted.call_part(part, Call(given, named), consumes=consumes)
        if fn is scanning.scan_part.__wrapped__:  # type: ignore[attr-defined]
            return self._jitted.scan_part(*args)
        return fn(*args, **kwargs)

    def _is_spent(self, state: Any) -> bool:
        """A sharded state comes as another tree, of this rank's rows, with the same `step`."""
        return self._spent is not None and isinstance(state, TrainState) and state.step is self._spent.step


def _name_of(fn: Callable[..., Any]) -> str:
    return getattr(fn, "__qualname__", type(fn).__name__)


def _call(executable: Any, given: arguments.Flat) -> Any:
    return executable(given.tensors)


def _may_compile() -> bool:
    """Not inside a trace, a transform or `eagerly`."""
    if torch.compiler.is_compiling() or torch_private.inside_transform():
        return False
    return isinstance(interception.current(), _Parts | None)


def _warn(obstacle: str) -> None:
    if obstacle == libraries.NO_COMPILER:
        _say_no_compiler()
    else:
        warnings.warn(f"part of a jitted function runs eagerly: {obstacle}", EagerWarning, stacklevel=4)


@functools.cache
def _say_no_compiler() -> None:
    warnings.warn(
        "no C++ compiler was found, so pf.jit runs eagerly. Install g++ or clang++, or name one in CXX",
        EagerWarning,
        stacklevel=5,
    )
