"""The model, optimizer and loss of a `fit` in words, so that a refusal can name what was edited.

Whether two runs are the same is decided by what they compute; see `identity`. These words decide only where
that is not known, as for a folder that an earlier release wrote.
"""

import functools
import inspect
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from purefit import data, metrics, tree
from purefit.checkpoint import run_folder
from purefit.checkpoint.run_folder import Change
from purefit.metrics import MetricSpecs

_IN_WORDS = ("config.fit.model", "config.fit.optimizer", "config.fit.loss")
# A run may go on with other values of these. The seed and the batch size are compared by what they decide.
_FREE = ("config.fit.compile", "config.fit.valid_every", "config.fit.seed", "config.fit.batch_size")


def changes(recorded: dict[str, Any], now: dict[str, Any]) -> list[Change]:
    """The settings that differ, but for free ones and for metrics that are gained."""
    lost = {owner for owner, _ in _metrics(recorded) - _metrics(now)}
    return [
        change
        for change in run_folder.differences(recorded, now)
        if change.path not in _FREE and _metrics_owner(change.path) in (None, *lost)
    ]


def gains_metrics(recorded: dict[str, Any], now: dict[str, Any]) -> bool:
    return _metrics(recorded) < _metrics(now)


def _metrics_owner(path: str) -> str | None:
    """For a metric's name, the path of the `fit` or the validation set that has it."""
    return found[1] if (found := re.fullmatch(r"(config\.fit(\.valid.*)?)\.metrics\.\d+", path)) else None


def _metrics(settings: dict[str, Any]) -> set[tuple[str, str]]:
    return {(owner, name) for path, name in tree.flatten(settings).items() if (owner := _metrics_owner(path))}


def decides(change: Change, changes: list[Change], settings: dict[str, Any]) -> bool:
    """Whether `change`, one of `changes` to the now recorded `settings`, makes another run by itself.

    A number that configures one of torch's layers or a loss does, even if a trial step agrees: it may act on
    some batches only, as `ignore_index` or a class's weight does.
    """
    if not change.path.startswith(_IN_WORDS):
        return True
    owner, found, name = change.path.rpartition(f".{run_folder.WHERE_KNOWN}.")
    if not found:
        same_loss = not any(one.path in ("config.fit.loss.0", "config.fit.loss.class") for one in changes)
        is_argument = change.path in ("config.fit.loss.1", "config.fit.loss.tensors")
        return is_argument and same_loss and None not in (change.before, change.now)
    layer = getattr(nn, tree.flatten(settings)[f"{owner}.class"], None)
    same_layer = all(one.path != f"{owner}.class" for one in changes)
    return (
        same_layer and name != "inplace" and callable(layer) and name in inspect.signature(layer).parameters
    )


def describe_fit(model: Any, optimizer: Any, loss: Any, specs: MetricSpecs) -> dict[str, Any]:
    """Names and settings that are the same in every process."""
    layers = dict(model.named_modules()) if isinstance(model, nn.Module) else {}
    return {
        "model": {name or "(whole)": _layer(layer) for name, layer in layers.items()},
        "optimizer": _choices(optimizer),
        **describe_criterion(loss, specs),
    }


def describe_criterion(loss: Any, specs: MetricSpecs) -> dict[str, Any]:
    return {"loss": _describe(loss), "metrics": list(metrics.resolve(specs))}


def _choices(optimizer: Any) -> list[str]:
    """Its name and switches. Its numbers are in the state, which is all that shows of one of `pf.optim`."""
    if isinstance(optimizer, torch.optim.Optimizer):
        optimizer = {**optimizer.defaults, "name": type(optimizer).__name__}
    options = {"name": optimizer} if isinstance(optimizer, str) else optimizer
    if not isinstance(options, Mapping):
        return []
    return sorted(
        x.lower() if isinstance(x, str) else name
        for name, x in options.items()
        if x is True or isinstance(x, str)
    )


def _layer(layer: nn.Module) -> dict[str, Any]:
    """Its class and numbers. A release of torch may add one, which must not make it another model."""

    def is_setting(name: str, value: Any) -> bool:
        numbers = value if isinstance(value, tuple) else [value]
        return name != "training" and name[0] != "_" and all(isinstance(x, (int, float)) for x in numbers)

    found = {name: repr(value) for name, value in vars(layer).items() if is_setting(name, value)}
    return {"class": type(layer).__name__, run_folder.WHERE_KNOWN: found}


def _describe(loss: Any) -> Any:
    if isinstance(loss, functools.partial):
        return [_describe(loss.func), data.fingerprint((loss.args, loss.keywords))]
    if isinstance(loss, nn.Module):
        return {**_layer(loss), "tensors": data.fingerprint(loss.state_dict())}
    return loss if loss is None or isinstance(loss, str) else getattr(loss, "__name__", type(loss).__name__)
