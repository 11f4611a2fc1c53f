"""The loss that a model computes itself, and what that is a mean over.

Models shift, mask and flatten their labels in many ways, and return only the mean. So the calls of torch's
loss functions in `forward` are watched: their arguments are the scores and labels that really count.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import optree
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from purefit._internal import outputs, torch_private
from purefit.errors import ConfigError
from purefit.losses import Loss
from purefit.module import criteria

IGNORED = -100

# The functions of `(scores, target)`, each with the criterion that metrics by name follow.
_CLASSIFYING = (functional.cross_entropy, functional.nll_loss)
CRITERIA: dict[Callable[..., Any], type[nn.Module]] = {
    **dict.fromkeys(_CLASSIFYING, nn.CrossEntropyLoss),
    **dict.fromkeys((functional.mse_loss, functional.l1_loss, functional.smooth_l1_loss), nn.MSELoss),
    functional.huber_loss: nn.MSELoss,
    functional.binary_cross_entropy: nn.BCELoss,
    functional.binary_cross_entropy_with_logits: nn.BCEWithLogitsLoss,
}


@dataclass(eq=False)
class Term:
    """One call of a loss function of torch's.

    Attributes:
        count: Of the class labels that are not ignored, or `None` if it has no class labels.
        is_sum: It gave a sum, which nothing has scaled since.
    """

    function: Callable[..., Any]
    scores: Tensor
    target: Tensor
    ignore_index: int
    count: Tensor | None
    is_sum: bool


class Terms(TorchFunctionMode):
    """While it is entered, it notes the terms, and follows them into what is computed from them."""

    def __init__(self) -> None:
        super().__init__()
        self._sources: dict[int, tuple[Tensor, list[Term]]] = {}  # holding a tensor keeps its id from reuse

    def of(self, value: Any) -> list[Term]:
        """The terms that the tensors in `value` were computed from."""
        found = [self._sources[id(x)][1] for x in optree.tree_leaves(value) if id(x) in self._sources]
        return list(dict.fromkeys(term for terms in found for term in terms))

    def __torch_function__(self, func: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        # torch hands a mode the tensors of a loss function by position, and all its options by name.
        if "reduction" in kwargs and func.__module__ == functional.__name__:
            result, term = _term(func, args, kwargs, result)
            self._sources[id(result)] = result, [term]
        elif self._sources and isinstance(result, Tensor) and (terms := self.of((args, kwargs))):
            self._sources[id(result)] = result, terms
            for term in terms if re.search("div|mul|mean", func.__name__) else ():
                term.is_sum = False
        return result


def _term(func: Any, args: Any, options: dict[str, Any], result: Tensor) -> tuple[Tensor, Term]:
    is_fused = func.__name__ == "linear_cross_entropy"
    scores, target = args[0], args[2 if is_fused else 1]
    ignore_index = IGNORED if options.get("ignore_index") is None else options["ignore_index"]
    count = None
    if (is_fused or func in _CLASSIFYING) and not target.is_floating_point():
        count = criteria.counted_labels(target, ignore_index, options["weight"])
        # A mean over no label is NaN, which would spoil the other terms. But a checkpointed block must do
        # the same when it is computed again, unwatched.
        if options["reduction"] == "mean" and torch_private.saved_tensor_hook() is None:
            result = result.masked_fill(count == 0, 0)
    return result, Term(func, scores, target, ignore_index, count, options["reduction"] == "sum")


def loss_in(output: Any) -> Tensor | Loss | None:
    """The output itself, its part called `loss`, or the first single number in a tuple."""
    for one in (output, outputs.part(output, "loss"), *(output if type(output) in (tuple, list) else ())):
        if isinstance(one, Loss) or (isinstance(one, Tensor) and one.ndim == 0):
            return one
    return None


def weighed(loss: Tensor | Loss, terms: list[Term], labels: Any, examples: Callable[[], int]) -> Loss:
    """A model's mean loss, with the number of things that its `terms` are means over."""
    if isinstance(loss, Loss):
        return loss
    if terms and all(term.is_sum for term in terms):
        raise ConfigError(
            f"the model's loss must be a mean, but it is {terms[0].function.__name__} with reduction='sum'. "
            "Ask for the mean, as with ctc_loss_reduction='mean', or return pf.Loss(total, weight)"
        )
    if counts := [term.count for term in terms if term.count is not None]:
        return Loss.mean(loss, sum(counts[1:], counts[0]))
    if rows := [term.target.shape[0] for term in terms if term.function in CRITERIA and term.target.ndim]:
        return Loss.mean(loss, rows[0])
    if not terms and isinstance(labels, Tensor) and labels.dtype in (torch.int32, torch.int64):
        return Loss.mean(loss, criteria.counted_labels(labels, IGNORED))
    return Loss.mean(loss, examples())


def compared(terms: list[Term], ignore_index: int) -> tuple[Tensor, Tensor, type[nn.Module]] | None:
    """The scores and the target of the main term, and its criterion. Ignored labels become `ignore_index`.

    Terms with the same classes and other labels are joined to it, as an answer's end is to its start.
    """
    known = sorted((term for term in terms if term.function in CRITERIA), key=lambda term: term.count is None)
    if not known:
        return None
    if (main := known[0]).count is None:  # `squeeze` may have taken the axis of a batch of one
        return torch.atleast_1d(main.scores), torch.atleast_1d(main.target), CRITERIA[main.function]
    alike = [main] + [
        term
        for term in known[1:]
        if term.count is not None
        and term.target is not main.target
        and term.scores.shape[1:] == main.scores.shape[1:]
    ]
    labels = torch.cat(
        [one.target.masked_fill(one.target == one.ignore_index, ignore_index) for one in alike]
    )
    scores = torch.cat([one.scores for one in alike]) if len(alike) > 1 else main.scores
    return scores, labels, CRITERIA[main.function]
