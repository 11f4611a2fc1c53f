"""An `nn.Module` as a `Model`."""

import copy
import functools
import inspect
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from purefit._internal import autograd, interception, memory, nested, torch_private
from purefit._internal.opaque import opaque
from purefit.errors import ConfigError, WrongTypeError
from purefit.module import borrowing, hidden_state, modes, randomness, rebuilding, scope, writes
from purefit.module.attributes import Attributes
from purefit.module.layers import Layers, Leaves
from purefit.module.model import HELD, Model
from purefit.module.scope import Written
from purefit.random import Key

# torch does not count all writes to statistics, so buffers of up to so many elements are always returned.
_SMALL_BUFFER = 2**16


def from_module(module: nn.Module) -> Model:
    """A pure model with a copy of the module's values, as flat dicts with `state_dict` names.

    A tied weight is one leaf. Parameters with `requires_grad=False` are buffers. The copies take no memory
    until either side is written to. The model borrows the module for each call and leaves it as it was.

    >>> model = from_module(nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3, affine=False)))
    >>> list(model.params), list(model.buffers)
    (['0.weight', '0.bias'], ['1.running_mean', '1.running_var', '1.num_batches_tracked'])
    """
    if not isinstance(module, nn.Module):
        raise WrongTypeError(f"expected an nn.Module or a pf.Model, not {type(module).__name__}")
    model = on_own_tensors(module)
    params, buffers = (
        {name: memory.moved(x) for name, x in part.items()} for part in (model.params, model.buffers)
    )
    return model.replace(params=params, buffers=buffers)


def on_own_tensors(module: nn.Module) -> Model:
    """The model whose leaves are the module's very tensors, for a caller who copies them."""
    inner = unwrapped(module)
    named: Leaves = {**dict(inner.named_parameters()), **dict(inner.named_buffers())}
    for name, leaf in named.items():
        if nn.parameter.is_lazy(leaf):
            raise ConfigError(f"{name} has no shape yet; call the lazy module on one batch first")
    paths = {id(leaf): name for name, leaf in named.items()}
    trained = trainable_parameters(inner)
    _require_apart(named, trained)
    stored = module.state_dict(keep_vars=True)
    return Model(
        params=trained,
        buffers={name: leaf for name, leaf in named.items() if name not in trained},
        apply=opaque(_ModuleFunction(inner, paths)),
        frozen={
            k: k
            for k, x in inner.named_parameters()
            if k not in trained and x.dtype.to_real().is_floating_point
        },
        state_names={name: paths[id(leaf)] for name, leaf in stored.items() if id(leaf) in paths},
        extra_state={name: copy.deepcopy(x) for name, x in stored.items() if name.endswith("_extra_state")},
        signature=_signature(inner),
        rebuild=functools.partial(rebuilding.with_values, inner),
    )


def trainable_parameters(module: nn.Module) -> Leaves:
    """The module's own parameters that become `params`, by path."""
    return {name: x for name, x in unwrapped(module).named_parameters() if x.requires_grad}


def as_model(model: Model | nn.Module) -> Model:
    return model if isinstance(model, Model) else from_module(model)


def _signature(module: nn.Module) -> inspect.Signature | None:
    if callable(base := getattr(type(module), "get_base_model", None)):  # peft's wrappers hide the arguments
        module = base(module)
    try:
        return inspect.signature(module.forward)
    except ValueError:  # it is written in C++, as a traced module's is
        return None


def _require_apart(named: Leaves, trained: Leaves) -> None:
    """Leaves that share memory are tied in an ordinary loop, and their copies would not be."""
    seen: dict[Any, str] = {}
    for name, x in named.items():
        if x.layout is torch.strided and x.numel():
            first = seen.setdefault((writes.storage_of(x), x.storage_offset()), name)
            if first != name and (name in trained or first in trained):
                raise _untied(name, first)


def _untied(name: str, other: str | None = None) -> ConfigError:
    cause = f"{name} shares its memory with {other}" if other else f"forward assigns to the parameter {name}"
    return ConfigError(
        f"{cause}, which a tree of parameters cannot follow. To tie weights, give both layers the same "
        "Parameter in __init__, or use the one weight in forward, as in F.linear(x, self.encoder.weight.T). "
        "To give one new values, write weight.data.copy_(values)"
    )


class _ModuleFunction:
    """A module's `apply`."""

    def __init__(self, module: nn.Module, paths: dict[int, str]) -> None:
        self.module, self.layers = module, Layers(module, paths)
        self.own = {paths[id(x)]: x for x in (*module.parameters(), *module.buffers())}
        self.trained = trainable_parameters(module)
        self.statistics = {paths[id(x)] for x in module.buffers() if x.numel() <= _SMALL_BUFFER}
        recurrent = [layer for layer in module.modules() if isinstance(layer, nn.RNNBase)]
        self.recurrent = {paths[id(x)] for layer in recurrent for x in layer.parameters()}
        before, training = Attributes(self.layers.named), modes.training_layers(module)
        before.restore()
        self._modes_by_frozen = {frozenset[str](): [id(layer) in training for layer in module.modules()]}
        self._examiner = hidden_state.Examiner()

    def __call__(
        self, params: Leaves, buffers: Leaves, key: Key, /, *args: Any, train: bool, **kwargs: Any
    ) -> tuple[Any, Leaves]:
        self.layers.require_unchanged()
        held = kwargs.pop(HELD, frozenset())
        flags = self._modes(held) if train else [False] * len(self.layers.named)
        given = {**buffers, **params}
        leaves = {path: given[path] for path in self.own}
        if (enclosing := scope.current()) is not None:
            enclosing.modules_own |= {id(x): path for path, x in self.trained.items()}
        hooks = interception.depends_on(self._gradient_hooks, "a hook on a parameter")
        is_inert = self.layers.are_inert()  # the guards below take longer than a small model
        if is_inert and not hooks and not borrowing.is_extended():
            with self.layers.holding(leaves, flags):
                return self.module(*map(_own, args), **kwargs), dict(buffers)

        copies = self._copies(leaves, enclosing, hooks)
        if is_inert:
            with borrowing.loan(self._borrowed(copies, flags, enclosing), self.layers.ids):
                return self.module(*map(_own, args), **kwargs), dict(buffers)
        is_first = enclosing is None or not enclosing.has_called(self)
        run = functools.partial(self._run, key, args, kwargs)
        again = functools.partial(self._recomputing, leaves, flags)
        with (
            borrowing.loan(self._borrowed(copies, flags, enclosing), self.layers.ids) as before,
            autograd.again_in_backward(again),
        ):
            with self._examiner.guarding(self.layers.named) if is_first else nullcontext():
                output = run()
            values, written = self._values(copies)
            # In an evaluation the weights are constants, so what follows from them alone may be cached.
            trial = self._trial(run, leaves, flags, (args, kwargs), params if train else {})
            self._examiner.examine(self.layers.named, before, trial, train)

        for path in written:
            self._report(Written(path, leaves[path], values[path].detach()), params, enclosing, train, held)
        changed = buffers.keys() & {*written, *self.statistics}
        return output, {**buffers, **{path: values[path].detach() for path in changed}}

    def _modes(self, held: frozenset[str]) -> list[bool]:
        if held not in self._modes_by_frozen:
            paths = {id(x): path for path, x in self.own.items()}
            frozen = modes.frozen_layers(self.module, paths, held)
            pairs = zip(self.layers.named.values(), self._modes_by_frozen[frozenset()], strict=True)
            self._modes_by_frozen[held] = [trains and id(layer) not in frozen for layer, trains in pairs]
        return self._modes_by_frozen[held]

    def _gradient_hooks(self) -> tuple[tuple[str, tuple[Any, ...], bool], ...]:
        """Each path whose parameter has hooks, with those on its gradient and whether it has later ones."""
        found = zip(self.trained, torch_private.tensor_hooks(self.trained.values()), strict=True)
        return tuple(
            (path, tuple((own or {}).values()), bool(late)) for path, (own, late) in found if own or late
        )

    def _copies(self, leaves: Leaves, enclosing: scope.Scope | None, hooks: Any) -> writes.Copies:
        copies = writes.Copies(leaves, self.recurrent)
        earlier = {} if enclosing is None else enclosing.params  # what earlier calls in this loss wrote
        for path, leaf in leaves.items():
            if id(leaf) in earlier:
                copies.tensors[path].detach().copy_(earlier[id(leaf)].new)
        for path, own, has_later in hooks:
            if not copies.tensors[path].requires_grad:
                continue
            if has_later:
                raise ConfigError(
                    f"{path} has a post-accumulate hook, but no gradient is ever stored in its `grad`. Use "
                    "register_hook, or change the gradient in a link of the optimizer"
                )
            autograd.note_hook()
            if enclosing is not None:
                enclosing.add_hooks(leaves[path], own)
            else:
                for hook in own:
                    copies.tensors[path].register_hook(hook)
        return copies

    def _run(self, key: Key, args: Any, kwargs: Any, mode: AbstractContextManager[Any] | None = None) -> Any:
        try:
            with randomness.following(key), mode or nullcontext():
                return self.module(*map(_own, args), **{name: _own(x) for name, x in kwargs.items()})
        except TypeError as error:
            if found := re.match(r"cannot assign '.*' as parameter ('.*')", str(error)):
                raise _untied(found[1]) from error
            raise

    def _values(self, copies: writes.Copies) -> tuple[Leaves, list[str]]:
        """What the layers hold after a call, and the paths of what that has written to or replaced."""
        replaced = self.layers.replaced(copies.tensors)
        for path, value in replaced.items():
            if path in self.trained or value is None:
                raise _untied(path)
        values, written = copies.tensors | replaced, [*copies.take_written(), *replaced]
        if not self.trained.keys().isdisjoint(written):
            _require_apart(values, self.trained)
        return values, written

    def _report(
        self,
        written: Written,
        params: Leaves,
        enclosing: scope.Scope | None,
        train: bool,
        held: frozenset[str],
    ) -> None:
        if written.name in held:
            return
        if enclosing is None:
            if written.name in params:
                scope.refuse_if_trained(written)
        elif written.name in params:
            enclosing.params[id(written.old)] = written
        elif train:
            enclosing.buffers.append((written, list(params.values())))

    def _trial(
        self, run: Callable[..., Any], leaves: Leaves, flags: list[bool], inputs: Any, varying: Leaves
    ) -> Callable[[hidden_state.Lineage], hidden_state.Trial]:
        """A function that repeats a call on fresh copies of the leaves, and on the attributes as they are."""
        extras = None

        def call(lineage: hidden_state.Lineage) -> hidden_state.Trial:
            nonlocal extras
            with writes.Copies(leaves, self.recurrent) as copies, scope.apart():
                weights = [x for path, x in copies.tensors.items() if path in varying]
                lineage.begin([*nested.parts(inputs), *weights])
                with self.layers.holding(copies.tensors, flags, extras):
                    start, output, extras = Attributes(self.layers.named), run(lineage), self.layers.extras()
                    return hidden_state.Trial(output, start.changes(), self._values(copies)[1])

        return call

    @contextmanager
    def _borrowed(
        self, copies: writes.Copies, flags: list[bool], enclosing: scope.Scope | None
    ) -> Iterator[Attributes]:
        with copies, self.layers.holding(copies.tensors, flags):
            before = Attributes(self.layers.named)
            if enclosing is not None:  # a loss function may read what `forward` has left, such as `net.kl`
                enclosing.restore_at_end(self, before)
            try:
                yield before
            finally:
                if enclosing is None:
                    before.restore()
            if late := copies.take_written():
                raise ConfigError(
                    f"the criterion or a metric writes to {late[0]}, which would be lost. Do that in the "
                    "module's forward, or in a hook that returns a new state"
                )

    @contextmanager
    def _recomputing(self, leaves: Leaves, flags: list[bool]) -> Iterator[None]:
        before = Attributes(self.layers.named)
        try:
            with self.layers.holding(writes.Copies(leaves).tensors, flags):
                yield
        finally:
            before.restore()


def unwrapped(module: nn.Module) -> nn.Module:
    """The module inside the wrappers of `torch.compile`, `DataParallel` and `DistributedDataParallel`."""
    if isinstance(module, (nn.DataParallel, nn.parallel.DistributedDataParallel)):
        return unwrapped(module.module)
    inner = dict(module.named_children()).get(torch_private.COMPILED_MODULE)
    return module if inner is None else unwrapped(inner)


def _own(argument: Any) -> Any:
    """A copy of an input, for a first layer with `inplace=True`."""
    return (
        memory.clone(argument) if isinstance(argument, Tensor) and argument.is_floating_point() else argument
    )
