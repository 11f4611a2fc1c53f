"""The properties that need a compiler: one graph, and the same result as eager."""

import re
import warnings
from typing import Any

from purefit.checking import rounding
from purefit.checking.report import Fault, Verdict
from purefit.checking.trial import Step, Trial
from purefit.checking.values import Record, repeat_faults
from purefit.compiler.jitted import Jitted, jit, trace
from purefit.errors import EagerWarning, TransformError


def without_jit(step: Step) -> Step:
    """The function inside `pf.jit`, so that the check leaves no trace in the caller's compiled one."""
    return without_jit(step.fn) if isinstance(step, Jitted) else step


def one_graph(trial: Trial) -> Verdict:
    def traced(state: Any, batch: Any) -> Any:
        trace(jit(trial.step, backend="eager"), state, batch)
        return state, {}

    try:
        trial.run(traced)
    except TransformError as error:
        reason, line = re.fullmatch(r"(?s).*?: (.*?)(?: \(([^()]*:\d+)\))?", str(error)).groups()  # type: ignore[union-attr]
        return Verdict((Fault("the step", f"cannot be traced whole: {reason}", line),))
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
    lines = [line.strip() for line in str(error).strip().splitlines()[:2]]
    return ". ".join(line.rstrip(".:") for line in lines if line) or type(error).__name__
