"""Tracing: running a function's own Python once on fake tensors, and recording ATen's operations.

The gradient's route, the masks and a module's behaviour are then those of eager code by construction.
"""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import FrameType
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.fx import Node
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from purefit._internal import autograd, interception, origins, seeding, shards, torch_private
from purefit._internal.deferred import Deferred
from purefit._internal.snapshot import Snapshot
from purefit.compiler import effects, graphs
from purefit.compiler.fakes import Fakes, UntraceableError, require_plain
from purefit.compiler.generators import TracedGenerator, generator_of
from purefit.compiler.layouts import Layout
from purefit.compiler.recorder import Recorder, arguments_of, map_tensors, tensors_in

aten = torch.ops.aten
_CPU = torch.device("cpu")
_FROM_LISTS, _READING = ("tensor", "as_tensor", "asarray", "new_tensor"), ("tolist", "numpy", "__array__")


class NeedsPythonError(UntraceableError):
    """The function has a loop or communication that must stay in Python, around parts that are compiled."""


class Tracer(Recorder):
    """A recorder for code that may reach real tensors, read values and draw random numbers.

    Attributes:
        arguments: The inputs that stand for the function's arguments.
        captured: Tensors from closures, and generators, each with the input that stands for it.
        checks: What must be true for the function to take the way that it took.
        obstacle: The first reason why there can be no program. The function itself may catch the error.
    """

    def __init__(
        self, fakes: Fakes, substitutes: Mapping[Callable[..., Any], Callable[..., Any]], unrolls: bool
    ) -> None:
        """`substitutes` stand in for torch's functions and interceptable ones, and may
        decline by giving `NotImplemented`.

        With `unrolls`, loops that would stay in Python are traced too.
        """
        super().__init__(fakes)
        self.snapshot = Snapshot(self._on_call)
        self.arguments: list[Node] = []
        self.captured: dict[Node, Any] = {}
        self.checks: list[Node] = []
        self.obstacle: UntraceableError | None = None
        self.substituted = False
        self.generators: dict[torch.device, TracedGenerator] = {}
        self._substitutes, self._unrolls = substitutes, unrolls
        self.values: dict[Node, Any] = {}  # real ones, for the inputs and for what has been read
        self._literals: set[Node] = set()
        self._stand_ins: dict[int, Tensor] = {}
        self._generator(_CPU)

    def argument(self, x: Tensor, symbols: Sequence[int | None] = ()) -> Tensor:
        """With the numbers of `symbols` for its axes, it stands for any contiguous tensor."""
        if shards.is_sharded(x):  # the parts that it calls get this rank's rows
            raise NeedsPythonError("it is given a sharded tensor")
        if type(x) not in (Tensor, torch.nn.Parameter):
            raise UntraceableError(f"it is given a tensor of the subclass {type(x).__name__}")
        fake = self._input(x, symbols)
        self.arguments.append(self.node(fake))
        return fake.requires_grad_(x.requires_grad)

    def _input(self, x: Tensor, symbols: Sequence[int | None] = ()) -> Tensor:
        require_plain(x)
        like = Layout.of(x)
        if symbols:
            pairs = zip(symbols, x.shape, strict=True)
            shape = [size if number is None else self.fakes.symbol(number, size) for number, size in pairs]
            like = like._replace(shape=tuple(shape)).in_order(range(x.ndim))
        fake = self.input(like)
        self.values[self.node(fake)] = x
        return fake

    def capture(self, source: Any) -> Tensor:
        """The fake tensor for a real one or for a generator's first state. A fake one stands for itself."""
        if isinstance(source, self.fakes.kind):
            return source
        if id(source) not in self._stand_ins:
            is_tensor = isinstance(source, Tensor)
            fake = self._input(source if is_tensor else self.generators[_device_of(source)].first_state)
            self._stand_ins[id(source)], self.captured[self.node(fake)] = fake, source
        return self._stand_ins[id(source)]

    def _generator(self, device: torch.device) -> TracedGenerator:
        device = _device_of(generator_of(device))  # the meta device has none of its own
        if device not in self.generators:
            self.generators[device] = TracedGenerator(self, device, self.capture)
        return self.generators[device]

    def refuse(self, reason: str, kind: type[UntraceableError] = UntraceableError) -> NoReturn:
        line = origins.users_line(sys._getframe())  # noqa: SLF001
        self.obstacle = self.obstacle or kind(f"{reason} ({line})" if line else reason)
        raise self.obstacle

    def run(self, fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Call `fn` while recording."""
        for node in self.arguments:
            if (device := node.meta["layout"].device).type == "cuda":
                self._generator(device)
        with (
            interception.intercepted_by(self._intercept),
            torch.compiler.set_stance("force_eager"),
            torch_private.announced_as_compiling(),
            without_attention_fast_path(),
            _BeforeDispatch(self),
            self,
        ):
            result = fn(*args, **kwargs)
        if self.obstacle is not None:
            raise self.obstacle
        return result

    def _on_call(self, frame: FrameType, event: str, function: Any) -> None:
        if self.snapshot.unwatched:
            self.refuse(self.snapshot.unwatched[0])
        if reason := effects.describe_call(frame, event, function):
            self.refuse(reason)
        if self.fakes.values and function is isinstance and "int" in frame.f_code.co_names:
            self.refuse("it may ask whether a size is an int, which a symbol is not")

    def _intercept(self, fn: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        if fn is interception.stay_in_python.__wrapped__:  # type: ignore[attr-defined]
            # Compiled parts could not be differentiated or vmapped, so there the loop is unrolled.
            if not (self._unrolls or torch_private.inside_transform() or autograd.is_recording()):
                self.refuse("it has a loop or communication that stays in Python", NeedsPythonError)
        elif fn is interception.depends_on.__wrapped__:  # type: ignore[attr-defined]
            self.snapshot.add_read(*args)
        elif fn is seeding.seed_torch_by_key.__wrapped__:  # type: ignore[attr-defined]
            for device in dict.fromkeys([_CPU, args[0].device]):
                self._generator(device).seed(args[0])
            return True
        return self.substituting(fn, args, kwargs)

    def substituting(self, fn: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        if fn in self._substitutes and not torch_private.inside_transform():
            result = self._substitutes[fn](*args, **kwargs)
            if result is not NotImplemented:
                self.substituted = True
                return result
        return fn(*args, **kwargs)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.prim.device.default:
            return args[0].device
        if Deferred in types:  # it fetches its values, and calls the operator again with those
            return NotImplemented
        if func.namespace == "profiler":
            return func(*args, **kwargs or {})
        watcher = sys.getprofile()  # the snapshot's, which would slow all of torch's own Python
        sys.setprofile(None)
        try:
            return self._dispatch(func, args, kwargs or {})
        except Exception as error:
            self.refuse(str(error) if isinstance(error, UntraceableError) else _describe(func, error))
        finally:
            sys.setprofile(watcher)

    def _dispatch(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if func.namespace in ("c10d", "_c10d_functional"):
            raise UntraceableError("it communicates with other ranks")
        if func is aten.lift_fresh.default and not isinstance(args[0], self.fakes.kind):  # torch.tensor(...)
            self._literals.add(self.node(literal := self.capture(args[0])))
            return self.record(aten.clone.default, (literal,), {})
        is_real = bool(args) and isinstance(args[0], Tensor) and not isinstance(args[0], self.fakes.kind)
        if is_real and arguments_of(func)[0][1]:
            raise UntraceableError("it writes to a tensor that is not its own")
        args, kwargs = (
            map_tensors(self.capture, args),
            {k: map_tensors(self.capture, x) for k, x in kwargs.items()},
        )
        if torch.Tag.data_dependent_output in func.tags:
            return self._read(func, args, kwargs)
        return self.record(func, args, kwargs)

    def _add_operator(self, func: Any, target: Any, args: Any, kwargs: dict[str, Any], layouts: Any) -> Node:
        named = dict(zip((name for name, _ in arguments_of(func)), args, strict=False)) | kwargs
        takes_rate = any(name == "dropout_p" for name, _ in arguments_of(func))
        if torch.Tag.nondeterministic_seeded not in func.tags or (takes_rate and not named.get("dropout_p")):
            return self.add(target, args, kwargs, layouts)
        if any(isinstance(one, torch.Generator) for one in (*args, *kwargs.values())):
            raise UntraceableError("it draws from a generator of its own")
        return self._generator(_first(layouts).device).add_draw(target, args, kwargs, layouts)

    def _read(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """The real result of an operator that gives a Python value.

        One that follows from constants alone is a constant. A library's yes or no is taken to stay, and is
        checked in each call: libraries ask whether an input is valid, or whether a mask is the causal one.
        """
        nodes = [self.node(x) for x in tensors_in(args)]
        varies = any(
            x not in self._literals if x.op == "placeholder" else graphs.symbols_in([x])
            for x in graphs.ancestors(nodes)
        )
        is_question = func in (aten.equal.default, aten.allclose.default) or args[0].dtype == torch.bool
        library = _reading_library()
        if varies and not (is_question and library):
            raise UntraceableError(f"{library or 'it'} reads the value of a tensor, as branching on one does")
        with torch.no_grad():
            real = map_tensors(lambda x: graphs.evaluate(self.node(x), self.values, self.fakes.values), args)
            value = func(*real, **kwargs)
        if varies and (func is not aten.equal.default or args[0].shape == args[1].shape):
            with self:
                compare = torch.eq if func is aten.equal.default else torch.isclose
                answer = (args[0] if len(args) == 1 else compare(*args, **kwargs)).all()
                check = answer if value else ~answer
            self.checks.append(self.node(check))
        return value


@contextmanager
def without_attention_fast_path() -> Iterator[None]:
    """In evaluation, torch's Transformer layers would turn to nested tensors and to one fused operator."""
    before = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(before)


class _BeforeDispatch(TorchFunctionMode):
    """Sees the few functions of torch's whose meaning would be lost by the time that they reach ATen."""

    def __init__(self, tracer: Tracer) -> None:
        super().__init__()
        self._tracer = tracer

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if func is torch.ops.higher_order.cond:  # one branch is taken, and needs no gradient rule of its own
            predicate, if_true, if_false, operands = args
            with self:
                return (if_true if _holds(predicate) else if_false)(*operands)
        if func is functional.one_hot and (classes := (*args[1:], kwargs.get("num_classes", -1))[0]) > 0:
            labels = args[0] if args else kwargs["input"]
            if not _holds(((labels >= 0) & (labels < classes)).all()):  # torch skips this check in a trace
                self._tracer.refuse("a label is out of range")
        elif name in ("tensor", "as_tensor") and len(args) == 1 and isinstance(args[0], torch.SymInt):
            return torch.full((), *args, **kwargs)  # torch would fix the size at its present value
        elif name in _FROM_LISTS and any(tensors_in(x) for x in args if isinstance(x, (list, tuple))):
            self._tracer.refuse(f"{name} reads the values of the tensors in a list; use torch.stack")
        elif name in seeding.RECURRENT and args[0].is_cuda and seeding.drops_between_layers(args):
            self._tracer.refuse("cuDNN keeps the state of a recurrent layer's dropout to itself")
        elif name in _READING and not isinstance(args[0], self._tracer.fakes.kind):
            self._tracer.refuse(f"it reads a tensor's values with {name}")
        return self._tracer.substituting(func, args, kwargs)


def _holds(predicate: Tensor) -> bool:
    return bool(predicate.bool())


def _reading_library() -> str | None:
    """The function that asks for a tensor's value, unless it is the user's own."""
    frame: FrameType | None = sys._getframe()  # noqa: SLF001
    while frame is not None:
        if frame.f_code is _holds.__code__:
            return "torch"
        name = str(frame.f_globals.get("__name__"))
        passes_on = frame.f_code.co_name == "__torch_function__" or name.startswith(("purefit", "torch._"))
        if not passes_on and name != "torch.overrides":
            return None if origins.of_namespace(frame.f_globals) == "user" else frame.f_code.co_qualname
        frame = frame.f_back
    return None


def _first(layouts: Any) -> Layout:
    return layouts if isinstance(layouts, Layout) else _first(layouts[0])


def _device_of(generator: torch.Generator) -> torch.device:
    return _CPU if generator.device.type == "cpu" else generator.device


def _describe(func: Any, error: Exception) -> str:
    if torch.Tag.dynamic_output_shape in func.tags:
        return f"the shape of the result of {func} depends on the values of a tensor"
    return f"{func} cannot be traced: {(str(error).splitlines() or [repr(error)])[0]}"
