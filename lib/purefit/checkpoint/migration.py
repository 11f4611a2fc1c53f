"""The loop's part of a checkpoint's extras, from any release, in today's form."""

from typing import Any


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
