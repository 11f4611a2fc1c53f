"""What a checkpoint of any release holds, in today's form."""

import re
from typing import Any

import torch


def with_remainders(stored: dict[str, Any], wanted: dict[str, Any]) -> dict[str, Any]:
    """Up to 0.3.0, a step kept no remainder for a 16-bit parameter. Those that are `wanted` begin at zero."""
    missing = [
        path for path in wanted.keys() - stored.keys() if re.search(r"opt_state\..*\bremainder\b", path)
    ]
    return stored | {
        path: torch.zeros(wanted[path].shape, dtype=torch.float32, device="cpu") for path in missing
    }


def loop_extras(extras: Any) -> dict[str, Any]:
    """Up to 0.3.0, `fit` and translation each kept what their hooks now keep under one key, "supervisor"."""
    extras = dict(extras) if isinstance(extras, dict) else {}
    if not (old := extras.pop("supervisor", None)):
        return extras
    if "history" not in old:
        best = {"monitor": "val_bleu", "step": old["best_step"], "score": old["best_bleu"]}
        return extras | {"hooks": {"Best": best, "Validation": {"tokenize": old.get("tokenize")}}}
    plan = {"decided": old["plan"]["decided"], "seen": old["plan"]["seen"], "signature": old["plan"]["form"]}
    return extras | {"stopped": old["stopped"], "hooks": {"Epochs": old, "CompilePlan": plan}}


def best_of(extras: Any) -> dict[str, Any]:
    """The `step`, `monitor` and `score` of the run's best epoch so far, or nothing if it has had none."""
    best = loop_extras(extras).get("hooks", {}).get("Best", {})
    return best if best.get("step") else {}
