"""The properties that need a compiler: one graph, and the same result as eager."""

import warnings
from typing import Any

import torch

from purefit import _torch
from purefit.checking import rounding
from purefit.checking.report import Fault, Verdict
from purefit.checking.source import is_users_file
from purefit.checking.trial import Step, Trial
from purefit.checking.values import Record, repeat_faults
from purefit.errors import EagerWarning
from purefit.jit import jit


def without_jit(step: Step) -> Step:
    """The function inside `pf.jit`, so that the check leaves no trace in the caller's compiled one."""
    while hasattr(step, "__wrapped__"):
        # `functools.wraps` has overwritten a function's own `__module__`.
        home = getattr(step, "__globals__", {}).get("__name__", type(step).__module__)
        if not f"{home}.".startswith(f"{jit.__module__}."):
            break
        step = step.__wrapped__
    return step


def one_graph(trial: Trial) -> Verdict:
    step = trial.step

    def whole(state: Any, batch: Any) -> Any:
        return step(state, batch)

    # Dynamo keeps its cache, and its limit on recompiling, on the code object, so each check gets its own.
    whole.__code__ = whole.__code__.replace()
    try:
        trial.run(torch.compile(whole, fullgraph=True, dynamic=False, backend="eager"))
    except Exception as error:  # the step has run eagerly, so tracing is the cause
        _torch.enable_saved_tensor_hooks()
        lines = [x for x in getattr(error, "real_stack", None) or [] if is_users_file(x.filename)]
        site = f"{lines[-1].filename}:{lines[-1].lineno}" if lines else _torch.failure_site(error)
        return Verdict((Fault("the step", f"cannot be traced whole: {_reason(error)}", site),))
    return Verdict()


def same_compiled(trial: Trial, eager: Record, jitted: Step, whole: bool) -> Verdict:
    """Compare with `pf.jit`, which is what will run. Of a step that is not `whole`, it compiles parts."""
    with warnings.catch_warnings():
        warnings.simplefilter("error" if whole else "ignore", EagerWarning)
        try:
            compiled, again = trial.run(jitted), trial.run(jitted)
        except Exception as error:
            return Verdict((Fault("the step", f"fails under pf.jit: {_reason(error)}"),))
    faults = repeat_faults(compiled, again, "compiled calls") or rounding.differences(trial, eager, compiled)
    return Verdict(tuple(faults))


def _reason(error: Exception) -> str:
    lines = [line.strip().removeprefix("Explanation: ") for line in str(error).strip().splitlines()[:2]]
    return ". ".join(line.rstrip(".:") for line in lines if line) or type(error).__name__
