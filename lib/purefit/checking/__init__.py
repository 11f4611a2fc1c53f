"""Checking that a step keeps the promises on which `jit`, `vmap` and resuming rely."""

from collections.abc import Callable, Iterator
from typing import Any

from purefit.checking import compiling, values
from purefit.checking.report import Fault, Report, Verdict
from purefit.checking.trial import Step, Trial
from purefit.checking.values import Record
from purefit.compiler.cpu import build
from purefit.compiler.jitted import jit
from purefit.errors import WrongTypeError
from purefit.tree import Tree

__all__ = ["Fault", "Report", "Verdict", "check"]


def check(
    train_step: Step,
    state: Tree,
    batch: Any,
    *,
    backend: str | Callable[..., Any] = "inductor",
    **options: Any,
) -> Report:
    """Whether a step is pure, repeatable, keeps its state's form, is one graph, and compiles to the same.

    The report is true if all five hold. Where one does not, it names the leaf or the line. The step runs
    several times, on copies, and what it changes in its closure or in the global generators is undone.

    Args:
        train_step: Any `(state, batch) -> (state, logs)`, under `pf.jit` or not.
        backend: That of `pf.jit`, for the compiled result. "aot_eager" is quick, but tests no generated code.
        options: Further arguments of `pf.jit`. Those of a step that is already jitted are not used.

    >>> import torch
    >>> def step(state, x):
    ...     return {"total": state["total"].add_(x)}, {}
    >>> report = check(step, {"total": torch.zeros(2)}, torch.ones(2), backend="aot_eager")
    >>> bool(report), bool(report.one_graph), report.pure.faults[0].subject
    (False, True, 'state.total')
    """
    if not callable(train_step):
        raise WrongTypeError(
            f"check takes the step itself, then its state and batch; got {type(train_step).__name__}"
        )
    if isinstance(batch, Iterator):
        raise WrongTypeError(
            "check runs the step several times on one batch: pass next(batches), not the iterator"
        )

    trial = Trial(compiling.without_jit(train_step), state, batch)
    jitted = jit(trial.step, backend=backend, **options)
    eager, repeatable = _repeat(trial)
    pure = Verdict(tuple(trial.side_effects()))
    new_state = {path: leaf for path, leaf in eager.items() if path.partition(".")[0] == "state"}
    changes = values.form_faults(values.record(state=state), new_state, "was {} and became {}")
    one_graph = compiling.one_graph(trial)
    if not repeatable:
        same_compiled = Verdict(unchecked="the step is not repeatable")
    elif backend == "inductor" and not build.has_compiler():
        same_compiled = Verdict(
            unchecked="no C++ compiler was found; install one, or pass backend='aot_eager'"
        )
    else:
        same_compiled = compiling.same_compiled(trial, eager, jitted, whole=bool(one_graph))
    return Report(pure, repeatable, Verdict(tuple(changes)), one_graph, same_compiled)


def _repeat(trial: Trial) -> tuple[Record, Verdict]:
    """The eager result, and whether a second call gives the same."""
    try:
        first, second = trial.twice()
    except RuntimeError as error:
        operation, found, _ = str(error).partition(" does not have a deterministic implementation")
        if not found:
            raise
        trial.deterministic = False
        return trial.eager(), Verdict((Fault(operation, "has no deterministic kernel"),))
    return first, Verdict(tuple(values.repeat_faults(first, second, "calls")))
