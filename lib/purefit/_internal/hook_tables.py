"""Telling whether a module has forward hooks, by the tables that their handles point to."""

import functools
from typing import Any

from torch import nn
from torch.nn.modules import module as shared


def _table(register: Any) -> dict[int, Any]:
    with register(lambda *_: None) as handle:
        return handle.hooks_dict_ref()


@functools.cache
def of_every_module() -> list[dict[int, Any]]:
    return [_table(shared.register_module_forward_hook), _table(shared.register_module_forward_pre_hook)]


def of(module: nn.Module) -> list[dict[int, Any]]:
    """They stay the module's own, and are all empty while no hook would see its calls."""
    return [
        _table(module.register_forward_hook),
        _table(module.register_forward_pre_hook),
        *of_every_module(),
    ]
