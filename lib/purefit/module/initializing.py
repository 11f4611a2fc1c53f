"""First values for a module that was built on the meta device, made one layer at a time.

What its constructor did to the weights is lost, so this does it again by the usual methods. Only the tensors
of one layer are real meanwhile, and what a method does to any other costs nothing.
"""

import functools
import types
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from purefit._internal import seeding, torch_private
from purefit.errors import ConfigError
from purefit.module.attributes import leaves_in

Init: TypeAlias = Callable[[nn.Module], Any]
Lineage: TypeAlias = list[nn.Module]  # a layer, and those around it up to the whole module

_RESETS, _OF_MODEL = ("reset_parameters", "_reset_parameters"), "_init_weights"
_WRITERS = {name for name in dir(nn.init) if name.endswith("_") and name[0] != "_"} | {
    "fill_",
    "zero_",
    "copy_",
}
_COPIERS = (nn.TransformerEncoder, nn.TransformerDecoder)  # their layers are copies, with no count of writes
_REMEDY = "Do that in a reset_parameters method, or in the init of pf.shard(net, init=lambda layer: ...)"


def first_values(
    module: nn.Module, wanted: Container[str], seed: int, init: Init | None
) -> Iterator[tuple[str, Tensor]]:
    """The `wanted` leaves by path, on the CPU. They depend on `seed` and the layer's name, and on no rank."""
    layers, named = dict(module.named_modules()), dict((*module.named_parameters(), *module.named_buffers()))
    paths = {id(x): path for path, x in named.items()}
    for name, layer in layers.items():
        _require_no_meta_attribute(name, layer, paths)
        prefix, parts = f"{name}." if name else "", name.split(".") if name else []
        own = torch_private.own_tensors(layer).items()
        # A tied weight is its first layer's.
        if keys := [key for key, x in own if paths.get(id(x)) == prefix + key and prefix + key in wanted]:
            lineage = [layers[".".join(parts[:end])] for end in range(len(parts), -1, -1)]
            with (
                seeding.seeded(seeding.derive("first values", seed, name)),
                _fresh(layer, module, "cpu") as now,
            ):
                _reset(lineage)
                _init_as_model(lineage)
                for one in lineage if init else ():
                    init(one)  # type: ignore[misc]
                values = now()
            for key in keys:
                _require_set(prefix + key, values[key])
            if init is None:
                _require_repeated(lineage, prefix, keys)
            yield from ((prefix + key, values[key].detach()) for key in keys)


@contextmanager
def _fresh(layer: nn.Module, module: nn.Module, device: str) -> Iterator[Callable[[], dict[str, Tensor]]]:
    """Within it, `layer` has unset tensors on `device`, which the result gives. No other write counts."""
    attributes, own = dict(vars(layer)), torch_private.own_tensors(layer)
    others = (*module.parameters(), *module.buffers())
    previous = torch_private.swap_tensors(
        layer, {k: x if x is None else _unset(x, device) for k, x in own.items()}
    )
    try:
        with torch.no_grad(), torch_private.uncounted_writes(others):
            yield functools.partial(torch_private.own_tensors, layer)
    except (RuntimeError, TypeError) as error:
        raise ConfigError(
            f"a {type(layer).__name__} on the meta device cannot get its first values ({error}). Build the "
            "module on the CPU, or give it weights="
        ) from error
    finally:
        torch_private.swap_tensors(layer, previous)
        vars(layer).update(attributes)


def _reset(lineage: Lineage) -> None:
    """As constructors do, the inner ones first."""
    for one in lineage:
        for reset in filter(None, (getattr(one, method, None) for method in _RESETS)):
            reset()


def _init_as_model(lineage: Lineage) -> None:
    """As `self.apply(self._init_weights)` does."""
    for index, one in enumerate(lineage):
        if (model := _model_in(lineage[index:])) is not None:
            getattr(model, _OF_MODEL)(one)


def _model_in(lineage: Lineage) -> nn.Module | None:
    return next((one for one in lineage if hasattr(type(one), _OF_MODEL)), None)


def _mark(dtype: torch.dtype) -> Any:
    """A value that no first weight has. Booleans have none."""
    if dtype.to_real().is_floating_point:
        return torch.nan
    return dtype is not torch.bool and torch.iinfo(dtype).max


def _unset(x: Tensor, device: str) -> Tensor:
    blank = torch.full(x.shape, _mark(x.dtype), dtype=x.dtype, device=device)
    return nn.Parameter(blank, x.requires_grad) if isinstance(x, nn.Parameter) else blank


def _require_set(path: str, x: Tensor) -> None:
    if x.is_meta or x.isnan().any() or (not torch_private.write_count(x) and (x == _mark(x.dtype)).all()):
        raise ConfigError(f"{path} is on the meta device, and nothing gives it its first values. {_REMEDY}")


def _require_repeated(lineage: Lineage, prefix: str, keys: list[str]) -> None:
    """Refuse where there are signs that the constructors did more than the usual methods."""
    for index, one in enumerate(lineage):
        model = _model_in(lineage[index:])
        has_convention = model is not None and _package(type(model)) == _package(type(one))
        if not has_convention and (writer := _writer_in_constructor(type(one))):
            raise ConfigError(
                f"{prefix}{keys[0]} is on the meta device, where the call of {writer} by "
                f"{type(one).__name__}'s constructor has had no effect. {_REMEDY}"
            )
    built = torch_private.own_tensors(lineage[0])
    with _fresh(lineage[0], lineage[-1], "meta") as now:
        _reset(lineage)
        _init_as_model(lineage)
        repeated = now()
    # A model's own method may skip what a layer's has done, so there only more writes are a sign.
    may_have_fewer = _model_in(lineage) is not None or any(isinstance(one, _COPIERS) for one in lineage)
    for key in keys:
        more = torch_private.write_count(built[key]) - torch_private.write_count(repeated[key])
        if more > 0 or (more < 0 and not may_have_fewer):
            raise ConfigError(
                f"{prefix}{key} is on the meta device, and was changed, replaced or copied after "
                f"reset_parameters, which cannot be done again. {_REMEDY}"
            )


def _package(kind: Any) -> str:
    return str(kind.__module__).partition(".")[0]


def _writer_in_constructor(kind: type) -> str | None:
    """A function such as `trunc_normal_` that its constructor names. Some leave no trace on a meta tensor."""
    waiting, seen = [vars(base).get("__init__") for base in kind.__mro__], set[Any]()
    while waiting:
        function = waiting.pop()
        if not isinstance(function, types.FunctionType) or function in seen or _package(function) == "torch":
            continue
        seen.add(function)
        names = set(function.__code__.co_names) - {*_RESETS, _OF_MODEL}
        if found := names & _WRITERS:
            return min(found)
        waiting += [getattr(kind, name, None) or function.__globals__.get(name) for name in sorted(names)]
    return None


def _require_no_meta_attribute(name: str, layer: nn.Module, leaves: Container[int]) -> None:
    for key, value in vars(layer).items():
        if any(isinstance(x, Tensor) and x.is_meta and id(x) not in leaves for x in leaves_in(value, 1)):
            raise ConfigError(
                f"{name or type(layer).__name__}.{key} is a tensor on the meta device that is neither a "
                "parameter nor a buffer, so it can get no values. Register it with register_buffer"
            )
