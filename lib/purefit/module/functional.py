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

from purefit._internal import autograd, hook_tables, interception, memory, nested, torch_private
from purefit._internal.opaque import opaque
from purefit.errors import ConfigError, WrongTypeError
from purefit.module import borrowing, hidden_state, modes, randomness, scope, writes
from purefit.module.attributes import Attributes, Change
from purefit.module.model import HELD, Model
from purefit.module.scope import Written
from purefit.random import Key

Leaves = dict[str, Tensor]
# They draw no random numbers, write to no tensor of theirs, and compute nothing again in the backward pass.
_INERT_LAYERS = (
    *(nn.Sequential, nn.Identity, nn.Flatten, nn.Linear, nn.Conv1d, nn.Conv2d, nn.LayerNorm),
    *(nn.MaxPool1d, nn.MaxPool2d, nn.AvgPool1d, nn.AvgPool2d, nn.AdaptiveAvgPool2d),
    *(nn.ReLU, nn.LeakyReLU, nn.GELU, nn.SiLU, nn.ELU, nn.Tanh, nn.Sigmoid, nn.Softmax, nn.LogSoftmax),
)
_SMALL_BUFFER = (
    2**16
)  # elements. torch does not count all writes to statistics, so these are always returned.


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
        params={name: memory.moved(leaf) for name, leaf in trained.items()},
        buffers={name: memory.moved(leaf) for name, leaf in named.items() if name not in trained},
        apply=opaque(_ModuleFunction(inner, paths)),
        state_names={name: paths[id(leaf)] for name, leaf in stored.items() if id(leaf) in paths},
        extra_state={name: copy.deepcopy(x) for name, x in stored.items() if name.endswith("_extra_state")},
        signature=_signature(inner),
    )


def trainable_parameters(module: nn.Module) -> Leaves:
    """The module's own parameters that become `params`, by path."""
    return {name: x for name, x in unwrapped(module).named_parameters() if x.requires_grad}


def as_model(model: Model | nn.Module) -> Model:
    return model if isinstance(model, Model) else from_module(model)


def _signature(module: nn.Module) -> inspect.Signature | None:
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
        "Parameter in __init__, or use the one weight in forward, as in F.linear(x, self.encoder.weight.T)"
    )


class _ModuleFunction:
    """Swaps tensors in and out itself: `functional_call` mixes them up where a submodule has two names."""

    def __init__(self, module: nn.Module, paths: dict[int, str]) -> None:
        self.module = module
        self.layers = dict(module.named_modules(prefix=type(module).__name__))
        layers = list(self.layers.values())
        self.layer_ids = frozenset(map(id, layers))
        self.own = {paths[id(x)]: x for x in (*module.parameters(), *module.buffers())}
        self.trained = trainable_parameters(module)
        # What `torch.compile` returns has this method, be it a function or a module.
        members = [x for layer in layers for x in (layer, *vars(layer).values())]
        self.has_compiled_layers = any("get_compiler_config" in getattr(x, "__dict__", ()) for x in members)
        is_inert = all(type(layer) in _INERT_LAYERS for layer in layers)
        self.hooks = [table for layer in layers for table in hook_tables.of(layer)] if is_inert else None
        self.slots = [
            {name: paths.get(id(leaf)) for name, leaf in torch_private.own_tensors(layer).items()}
            for layer in layers
        ]
        self.statistics = {paths[id(x)] for x in module.buffers() if x.numel() <= _SMALL_BUFFER}
        self.recurrent = {
            paths[id(x)] for one in layers if isinstance(one, nn.RNNBase) for x in one.parameters()
        }
        before = Attributes(self.layers)
        training = modes.training_layers(module)
        before.restore()
        self._modes_by_frozen = {
            frozenset[str](): [id(layer) in training for layer in layers]
        }  # by what is frozen
        self._harmless: set[tuple[str, bool]] = set()  # attributes that a call sets, in training or not

    def __call__(
        self, params: Leaves, buffers: Leaves, key: Key, /, *args: Any, train: bool, **kwargs: Any
    ) -> tuple[Any, Leaves]:
        held = kwargs.pop(HELD, frozenset())
        flags = self._modes(held) if train else [False] * len(self.layers)
        given = {**buffers, **params}
        leaves = {path: given[path] for path in self.own}
        if (enclosing := scope.current()) is not None:
            enclosing.modules_own |= {id(x): path for path, x in self.trained.items()}
        hooks = interception.depends_on(self._gradient_hooks, "a hook on a parameter")
        if self._is_inert() and not hooks and not borrowing.is_extended():
            with self._holding(leaves, flags):  # the guards below take longer than a small model
                return self.module(*map(_own, args), **kwargs), dict(buffers)

        copies = self._copies(leaves, enclosing, hooks)
        run = functools.partial(self._run, key, args, kwargs)
        again = functools.partial(self._recomputing, leaves, flags)
        with (
            borrowing.loan(self._borrowed(copies, flags, enclosing), self.layer_ids) as before,
            autograd.again_in_backward(again),
        ):
            output = run()
            values, written = self._values(copies)
            if tensors := before.written_tensors():
                raise hidden_state.refusal(tensors[0])
            changes = filter(hidden_state.needs_trial, before.changes())
            if new := {(one.name, train) for one in changes} - self._harmless:
                self._try_attributes(before, run, leaves, flags, [*nested.parts((args, kwargs))], params)
                self._harmless |= new

        for path in written:
            self._report(Written(path, leaves[path], values[path].detach()), params, enclosing, train, held)
        changed = buffers.keys() & {*written, *self.statistics}
        return output, {**buffers, **{path: values[path].detach() for path in changed}}

    def _is_inert(self) -> bool:
        if self.hooks is None or any(self.hooks):
            return False
        return all("forward" not in vars(layer) for layer in self.layers.values())

    def _modes(self, held: frozenset[str]) -> list[bool]:
        if held not in self._modes_by_frozen:
            paths = {id(x): path for path, x in self.own.items()}
            frozen = modes.frozen_layers(self.module, paths, held)
            pairs = zip(self.layers.values(), self._modes_by_frozen[frozenset()], strict=True)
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
        for path, leaf in leaves.items() if enclosing is not None and enclosing.params else ():
            if enclosing is not None and id(leaf) in enclosing.params:  # an earlier call has written to it
                copies.tensors[path].detach().copy_(enclosing.params[id(leaf)].new)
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
            for hook in own if enclosing is None else ():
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
        values, written = dict(copies.tensors), copies.take_written()
        for layer, slots in zip(self.layers.values(), self.slots, strict=True):
            now = torch_private.own_tensors(layer) if slots else {}
            for name, path in slots.items():
                if path is not None and (value := now.get(name)) is not copies.tensors[path]:
                    if path in self.trained or value is None:
                        raise _untied(path)
                    values[path] = value
                    written.append(path)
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

    def _try_attributes(
        self,
        before: Attributes,
        run: Callable[..., Any],
        leaves: Leaves,
        flags: list[bool],
        inputs: Any,
        params: Leaves,
    ) -> None:
        """Refuse state in attributes. Afterwards the layers are as the real call has left them."""
        left: list[dict[str, Any]] = [{} for _ in self.slots]  # buffers that were None, or not there

        def call(lineage: hidden_state.Lineage) -> tuple[Any, list[Change]]:
            copies = writes.Copies(leaves).tensors
            lineage.begin([*inputs, *(copies[path] for path in params if path in copies)])
            with self._holding(copies, flags, left):
                start, output = Attributes(self.layers), run(lineage)
                for layer, slots, extra in zip(self.layers.values(), self.slots, left, strict=True):
                    extra |= {
                        k: x for k, x in torch_private.own_tensors(layer).items() if slots.get(k) is None
                    }
                return output, start.changes()

        with scope.apart():
            hidden_state.require_none(self.layers, before, call)

    @contextmanager
    def _borrowed(
        self, copies: writes.Copies, flags: list[bool], enclosing: scope.Scope | None
    ) -> Iterator[Attributes]:
        with copies, self._holding(copies.tensors, flags):
            before = Attributes(self.layers)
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
        before = Attributes(self.layers)
        try:
            with self._holding(writes.Copies(leaves).tensors, flags):
                yield
        finally:
            before.restore()

    @contextmanager
    def _holding(
        self, tensors: Leaves, flags: list[bool], extras: list[dict[str, Any]] | None = None
    ) -> Iterator[None]:
        """The layers with these tensors and modes. `extras` are more tensors for each layer, by name."""
        layers = self.layers.values()
        previous = [
            torch_private.swap_tensors(
                layer, {name: path and tensors[path] for name, path in slots.items()} | extra
            )
            for layer, slots, extra in zip(layers, self.slots, extras or [{}] * len(layers), strict=True)
        ]
        modes_before = [layer.training for layer in layers]
        try:
            for layer, flag in zip(layers, flags, strict=True):
                vars(layer)["training"] = flag
            # A layer's own compiled code would not draw from the key.
            uncompile = self.has_compiled_layers and not torch.compiler.is_compiling()
            with torch.compiler.set_stance("force_eager") if uncompile else nullcontext():
                yield
        finally:
            for layer, own, flag in zip(layers, previous, modes_before, strict=True):
                torch_private.swap_tensors(layer, own)
                vars(layer)["training"] = flag


def unwrapped(module: nn.Module) -> nn.Module:
    """The module inside the wrappers of `torch.compile`, `DataParallel` and `DistributedDataParallel`."""
    if isinstance(module, (nn.DataParallel, nn.parallel.DistributedDataParallel)):
        return unwrapped(module.module)
    inner = dict(module.named_children()).get(torch_private.COMPILED_MODULE)
    return module if inner is None else unwrapped(inner)


def _own(argument: Any) -> Any:
    """A copy of an input, for a first layer with `inplace=True`."""
    return argument.clone() if isinstance(argument, Tensor) and argument.is_floating_point() else argument
