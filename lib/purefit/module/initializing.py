"""First values for a module that was built on the meta device, made one layer at a time.

What its constructor did to the weights is lost, so this does it again by the usual methods. Only the tensors
of one layer are real meanwhile, and what a method does to any other costs nothing.
"""

from collections.abc import Callable, Container, Iterator
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from purefit._internal import seeding, torch_private
from purefit.errors import ConfigError
from purefit.module.attributes import leaves_in

Init: TypeAlias = Callable[[nn.Module], Any]
_RESETS, _OF_LIBRARIES = ("reset_parameters", "_reset_parameters"), "_init_weights"
_REMEDY = (
    "Give its layer a reset_parameters method that does all of that, or pass pf.shard(net, init=fn) as the "
    "model, where fn(layer) does"
)


def first_values(
    module: nn.Module, wanted: Container[str], seed: int, init: Init | None
) -> Iterator[tuple[str, Tensor]]:
    """The `wanted` leaves by path, on the CPU. They depend on `seed` and the layer's name, and on no rank."""
    layers = dict(module.named_modules())
    paths = {id(x): path for path, x in (*module.named_parameters(), *module.named_buffers())}
    built = {
        path: torch_private.write_count(x)
        for path, x in (*module.named_parameters(), *module.named_buffers())
    }
    for name, layer in layers.items():
        _require_no_meta_attribute(name, layer, paths)
        own = {key: x for key, x in torch_private.own_tensors(layer).items() if x is not None}
        prefix = f"{name}." if name else ""
        # A tied weight is its first layer's.
        if keys := [key for key, x in own.items() if paths[id(x)] == prefix + key and prefix + key in wanted]:
            parts = name.split(".") if name else []
            lineage = [layers[".".join(parts[:end])] for end in range(len(parts), -1, -1)]
            with seeding.seeded(seeding.derive("first values", seed, name)), torch.no_grad():
                values = _initialized(lineage, own, init)
            for key in keys:
                _require_set(prefix + key, values[key], 0 if init else built[prefix + key])
                yield prefix + key, values[key].detach()


def _initialized(lineage: list[nn.Module], own: dict[str, Tensor], init: Init | None) -> dict[str, Tensor]:
    """The tensors of the first layer of a `lineage`, which goes up from there to the whole module."""
    layer, attributes = lineage[0], dict(vars(lineage[0]))
    previous = torch_private.swap_tensors(
        layer, torch_private.own_tensors(layer) | {k: _unset(x) for k, x in own.items()}
    )
    try:
        for one in lineage:  # as constructors do, the inner ones first
            for reset in filter(None, (getattr(one, method, None) for method in _RESETS)):
                reset()
        for index, one in enumerate(lineage):  # as `Module.apply` does
            owners = (
                getattr(outer, _OF_LIBRARIES) for outer in lineage[index:] if hasattr(outer, _OF_LIBRARIES)
            )
            if (apply := init or next(owners, None)) is not None:
                apply(one)
        return torch_private.own_tensors(layer)
    except (RuntimeError, TypeError) as error:
        raise ConfigError(
            f"a {type(layer).__name__} on the meta device cannot get its first values: {error}. {_REMEDY}"
        ) from error
    finally:
        torch_private.swap_tensors(layer, previous)
        vars(layer).update(attributes)


def _mark(dtype: torch.dtype) -> Any:
    """A value that no first weight has. Booleans have none."""
    return (
        torch.nan if dtype.to_real().is_floating_point else dtype is not torch.bool and torch.iinfo(dtype).max
    )


def _unset(x: Tensor) -> Tensor:
    blank = torch.empty(x.shape, dtype=x.dtype, device="cpu")
    blank.data.fill_(_mark(x.dtype))  # through `data`, which torch does not count as a write
    return nn.Parameter(blank, x.requires_grad) if isinstance(x, nn.Parameter) else blank


def _require_set(path: str, x: Tensor, writes_when_built: int) -> None:
    writes = torch_private.write_count(x)
    if (
        x.is_meta
        or x.isnan().any()
        or (not x.is_floating_point() and not writes and (x == _mark(x.dtype)).all())
    ):
        raise ConfigError(f"{path} is on the meta device, and nothing gives it its first values. {_REMEDY}")
    if writes_when_built > writes > 0:
        raise ConfigError(
            f"{path} is on the meta device, and a constructor has written to it after reset_parameters, "
            f"which cannot be done again. {_REMEDY}"
        )


def _require_no_meta_attribute(name: str, layer: nn.Module, leaves: Container[int]) -> None:
    for key, value in vars(layer).items():
        if any(isinstance(x, Tensor) and x.is_meta and id(x) not in leaves for x in leaves_in(value, 1)):
            raise ConfigError(
                f"{name or type(layer).__name__}.{key} is a tensor on the meta device that is neither a "
                "parameter nor a buffer, so it can get no values. Register it with register_buffer"
            )
