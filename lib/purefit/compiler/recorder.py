"""Recording ATen's operations on fake tensors as a graph in which nothing is written to.

The recorder knows tensors by their memory. A write gives that memory a new value, and a view that was made
before is then taken again from the new value. So views, `.data` and `detach` need no rules of their own.
"""

import functools
import itertools
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from purefit._internal import torch_private
from purefit.compiler.fakes import Fakes, UntraceableError, layouts_of
from purefit.compiler.layouts import Layout, layout

aten = torch.ops.aten
# These update their running statistics in training, and do not say so.
_BATCH_NORMS = (aten.native_batch_norm.default, aten.cudnn_batch_norm.default, aten.miopen_batch_norm.default)
_RESHAPES = ("view.default", "_unsafe_view.default", "_reshape_alias.default")
_LAZY_VIEWS = {"_conj.default": "_conj_physical", "_neg_view.default": "neg"}


@dataclass
class _Memory:
    value: Node  # of all of it
    views: dict[Layout, Node]
    has_twin: bool = False  # it is also seen under another dtype, which we record as a copy


class Recorder(torch_private.DispatchMode):
    """While it is entered, each operation adds a node to `graph`."""

    def __init__(self, fakes: Fakes) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.graph, self.fakes = Graph(), fakes
        self._memory: dict[torch.UntypedStorage, _Memory] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.prim.device.default:
            return args[0].device
        return self.record(func, args, kwargs or {})

    def input(self, like: Layout) -> Tensor:
        """A fake tensor for one more input of the graph."""
        return self.results(self._with_layout(self.graph.placeholder("input"), like))

    def node(self, x: Tensor) -> Node:
        """The node of the present value of `x`."""
        if (memory := self._memory.get(x.untyped_storage())) is None:
            raise UntraceableError("it uses a tensor that is left over from another trace")
        wanted = Layout.of(x, x.storage_offset())
        if wanted not in memory.views and self.fakes.values:  # two symbols may since have proved equal
            memory.views = {self.fakes.settled(old): node for old, node in memory.views.items()}
        if wanted not in memory.views:
            memory.views[wanted] = self._view_again(memory.value, wanted)
        return memory.views[wanted]

    def value_of_memory(self, x: Tensor) -> Node:
        return self._memory[x.untyped_storage()].value

    def add(self, target: Callable[..., Any], args: Any, kwargs: dict[str, Any], layouts: Any) -> Node:
        """A node that calls `target`. Its arguments may be tensors or nodes."""
        args, kwargs = (
            map_tensors(self.node, tuple(args)),
            {k: map_tensors(self.node, x) for k, x in kwargs.items()},
        )
        args, kwargs = self.fakes.settled((args, kwargs))
        name = target.__name__.partition(".")[0]
        return self._with_layout(self.graph.create_node("call_function", target, args, kwargs, name), layouts)

    def results(self, node: Node) -> Any:
        """New fake tensors for what `node` gives."""
        found = layout(node)
        if isinstance(found, list):
            return [self.results(self.add(operator.getitem, (node, i), {}, x)) for i, x in enumerate(found)]
        if not isinstance(found, Layout):
            return found
        node.meta["layout"] = found = found.dense() if node.op != "placeholder" else found
        fake = self.fakes.new(found)
        self._memory[fake.untyped_storage()] = _Memory(node, {found: node})
        return fake

    def record(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if torch.Tag.inplace_view in func.tags:  # it changes a tensor's layout, and none of its memory
            with self.fakes.mode:
                return func(*args, **kwargs)
        if written := _written(func, args, kwargs):
            return self._record_write(func, args, kwargs, written)
        if func.__name__ in _LAZY_VIEWS:
            return self._twins(
                args[0], self.record(getattr(aten, _LAZY_VIEWS[func.__name__]).default, args, kwargs)
            )
        layouts = self.fakes.settled(self.fakes.infer(func, args, kwargs))
        if is_view(func) and isinstance(layouts, Layout) and layouts.dtype != args[0].dtype:
            copy = getattr(getattr(aten, f"{func.overloadpacket.__name__}_copy"), func.__name__.split(".")[1])
            return self._twins(args[0], self.record(copy, args, kwargs))
        if is_view(func):
            return self._record_view(func, args, kwargs, layouts)
        if not isinstance(layouts, (Layout, list, type(None))):
            return layouts
        return self.results(self._add_operator(func, func, args, kwargs, layouts))

    def _twins(self, base: Tensor, copy: Tensor) -> Tensor:
        for x in (base, copy):
            self._memory[x.untyped_storage()].has_twin = True
        return copy

    def _add_operator(self, func: Any, target: Any, args: Any, kwargs: dict[str, Any], layouts: Any) -> Node:
        """The node for the operator `func`, which `target` calls or is."""
        return self.add(target, args, kwargs, layouts)

    def _with_layout(self, node: Node, layouts: Any) -> Node:
        node.meta["layout"] = self.fakes.settled(layouts)
        return node

    def _record_view(self, func: Any, args: Any, kwargs: dict[str, Any], layouts: Any) -> Any:
        base = args[0]
        if isinstance(layouts, list):  # one node for each piece, so that all views have one result
            axis = (*args, *kwargs.values(), 0)[1 if func is aten.unbind.int else 2]
            if func is aten.unbind.int:
                return [self.record(aten.select.int, (base, axis, i), {}) for i in range(len(layouts))]
            ends = self.fakes.traced(list(itertools.accumulate(one.shape[axis] for one in layouts)))
            cuts = zip([0, *ends], ends, strict=False)
            return [self.record(aten.slice.Tensor, (base, axis, start, end), {}) for start, end in cuts]
        storage = base.untyped_storage()
        self.node(base)
        views = self._memory[storage].views
        if layouts not in views and func is not aten.as_strided.default:
            # In a graph without writes, a view may as well be a copy. So passes may change strides.
            if func.__name__ in _RESHAPES:
                func, args = aten.reshape.default, (base, list(layouts.shape))
            views[layouts] = self.add(func, args, kwargs, layouts)
        return self.fakes.view(storage, layouts)

    def _view_again(self, value: Node, wanted: Layout) -> Node:
        whole = value.meta["layout"] = self.fakes.settled(layout(value))
        end, room = self.fakes.traced((wanted.nbytes + wanted.offset * whole.dtype.itemsize, whole.nbytes))
        if whole.dtype != wanted.dtype or end > room:
            raise UntraceableError("it resizes a tensor in place")
        if not (whole.is_dense and _covers(wanted, whole)):
            return self.add(take, (value, whole.stride, *wanted[:3]), {}, wanted)
        value = self._permuted(value, whole.memory_order)
        order = wanted.memory_order
        shape, stride = (tuple(one[axis] for axis in order) for one in wanted[:2])
        value = self.add(
            aten.reshape.default, (value, list(shape)), {}, wanted._replace(shape=shape, stride=stride)
        )
        return self._permuted(value, [order.index(axis) for axis in range(len(order))])

    def _permuted(self, value: Node, order: list[int]) -> Node:
        if order == sorted(order):
            return value
        shape, stride = (tuple(one[axis] for axis in order) for one in layout(value)[:2])
        return self.add(
            aten.permute.default, (value, order), {}, layout(value)._replace(shape=shape, stride=stride)
        )

    def _record_write(self, func: Any, args: Any, kwargs: dict[str, Any], written: list[int | str]) -> Any:
        if func is aten.copy_.default:
            self.assign(args[0], self.results(self.add(aten.copy.default, args[:2], {}, Layout.of(args[0]))))
            return args[0]
        if written == [0] and isinstance(args[0], Tensor) and (twin := _pure_twin(func)):
            self.assign(args[0], self.record(twin, args, kwargs))
            return args[0]
        nodes = map_tensors(self.node, (args, list(kwargs.values())))
        with self.fakes.mode:
            result = func(*args, **kwargs)
        layouts = self.fakes.infer(func, args, kwargs) if func in _BATCH_NORMS else layouts_of(result)
        targets = tensors_in([args[key] if isinstance(key, int) else kwargs[key] for key in written])
        copies = [self.fakes.infer(aten.clone.default, (x,), {}) for x in targets]
        call = (func, written, *nodes[0]), dict(zip(kwargs, nodes[1], strict=True))
        new_values, new = self.results(self._add_operator(func, on_copies, *call, [copies, layouts]))
        for target, value in zip(targets, new_values, strict=True):
            self.assign(target, value)
        if isinstance(result, Tensor):
            return result if any(result is x for x in targets) else new
        return result and [
            old if any(old is x for x in targets) else x for old, x in zip(result, new, strict=True)
        ]

    def assign(self, target: Tensor, value: Tensor) -> None:
        """Give `target`, and all that shares its memory, the values of `value`."""
        memory = self._memory[target.untyped_storage()]
        if memory.has_twin:
            raise UntraceableError("it writes to a tensor that it also views under another dtype")
        view = Layout.of(target, target.storage_offset())
        new = self.node(value)
        if _covers(view, self.fakes.settled(layout(memory.value))):
            if self.fakes.settled(layout(new)) != view or new is not self.value_of_memory(value):
                new = self.add(aten.copy.default, (target, new), {}, view)
            memory.value, memory.views = new, {view: new}
        else:
            arguments = memory.value, new, layout(memory.value).stride, *view[:3]
            memory.value = self.add(put, arguments, {}, layout(memory.value))
            memory.views = {layout(memory.value): memory.value}


def take(base: Tensor, base_stride: Any, shape: Any, stride: Any, offset: int) -> Tensor:
    """Any view of the memory that `base` has with `base_stride`."""
    base = base if base.stride() == tuple(base_stride) else _copy(base, base_stride)
    return base.as_strided(shape, stride, base.storage_offset() + offset)


def put(base: Tensor, value: Tensor, base_stride: Any, *view: Any) -> Tensor:
    """A copy of `base` with `value` in the place of such a view."""
    take(result := _copy(base, base_stride), base_stride, *view).copy_(value)
    return result


def _copy(x: Tensor, stride: Any) -> Tensor:
    return x.new_empty_strided(x.shape, stride).copy_(x)


def on_copies(func: Any, written: list[int | str], /, *args: Any, **kwargs: Any) -> tuple[list[Tensor], Any]:
    """Call an operator on copies of the arguments that it writes to. Gives the copies, and its result."""
    given: dict[Any, Any] = {**dict(enumerate(args)), **kwargs}
    given |= {key: map_tensors(Tensor.clone, given[key]) for key in written}
    result = func(*(given[index] for index in range(len(args))), **{name: given[name] for name in kwargs})
    return tensors_in([given[key] for key in written]), result


def map_tensors(fn: Callable[[Tensor], Any], value: Any) -> Any:
    """For the arguments of an operator, which nest only in lists and tuples."""
    if isinstance(value, Tensor):
        return fn(value)
    if isinstance(value, (list, tuple)):
        return (list if isinstance(value, list) else tuple)([map_tensors(fn, one) for one in value])
    return value


def tensors_in(value: Any) -> list[Tensor]:
    found: list[Tensor] = []
    map_tensors(found.append, value)
    return found


def is_view(target: Any) -> bool:
    return target is take or getattr(target, "is_view", False) or getattr(target, "__name__", "") in _RESHAPES


def _covers(view: Layout, whole: Layout) -> bool:
    return view.offset == 0 and view.is_dense and view.nbytes == whole.nbytes


arguments_of = functools.cache(torch_private.arguments_of)


def _written(func: Any, args: Any, kwargs: dict[str, Any]) -> list[int | str]:
    """The positions or names of the arguments that this call writes to."""
    if func in _BATCH_NORMS:
        return [index for index in (3, 4) if args[5] and args[index] is not None]
    return [
        index if index < len(args) else name
        for index, (name, writes) in enumerate(arguments_of(func))
        if writes and (index < len(args) or name in kwargs)
    ]


@functools.cache
def _pure_twin(func: Any) -> Any:
    """`add.Tensor` for `add_.Tensor`, or `None`. Random operators' twins differ in more than that."""
    name, _, overload = func.__name__.partition(".")
    if not name.endswith("_") or func.namespace != "aten" or torch.Tag.nondeterministic_seeded in func.tags:
        return None
    twin = getattr(getattr(aten, name[:-1], None), overload, None)
    same = twin is not None and arguments_of(twin) == [(one, False) for one, _ in arguments_of(func)]
    return twin if same else None
