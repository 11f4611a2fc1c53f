"""One call of a torch optimizer's `step`, on parameters of its own."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from purefit import tree
from purefit._internal import memory
from purefit.errors import ConfigError
from purefit.optim import applying

Tensors: TypeAlias = dict[str, Tensor]
Closure: TypeAlias = Callable[[Tensors], tuple[Tensor, Tensors]]


class Member(NamedTuple):
    """One of the optimizer's parameters, in real numbers."""

    shape: torch.Size
    dtype: torch.dtype
    attributes: dict[str, Any]

    @staticmethod
    def of(param: Tensor) -> "Member":
        """With at least 32 bits: in bf16, torch's optimizers would round small updates away."""
        real = applying.as_real(param.detach())
        return Member(real.shape, torch.promote_types(real.dtype, torch.float32), dict(vars(param)))


@dataclass(frozen=True)
class Members:
    """The optimizer's parameters by name. L-BFGS `adds_to_frozen` ones too, though only zeros."""

    trained: dict[str, Member]
    frozen: dict[str, Member]
    adds_to_frozen: bool

    def copies(self, params: Tensors) -> Tensors:
        """Parameters that an optimizer may change."""
        own: Tensors = {}
        for path, member in self.trained.items():
            own[path] = torch.nn.Parameter(memory.clone(params[path].detach().to(member.dtype)))
            vars(own[path]).update(member.attributes)
        return own

    def stand_ins(self, device: torch.device, value: float = 0.0) -> Tensors:
        """For the frozen ones, with no memory. In trial steps, NaN shows whether an optimizer uses them."""

        def make(one: Member) -> Tensor:
            if self.adds_to_frozen:
                return torch.zeros(one.shape, dtype=one.dtype, device=device)
            return torch.full((), value, dtype=one.dtype, device=device).expand(one.shape)

        return {name: make(one) for name, one in self.frozen.items()}


def step(
    optimizer: torch.optim.Optimizer, own: Tensors, grads: Tensors, loss: Any, closure: Closure | None
) -> None:
    """Update the `own` parameters. `loss` and `grads` are those at their present values."""
    first, wants_grad, calls = tree.copy(own), torch.is_grad_enabled(), 0

    def give(grads: Tensors) -> None:
        for path, param in own.items():
            grad = torch.empty_like(param).copy_(grads[path].detach())  # an optimizer may write to it
            param.grad = grad.to_sparse(1) if isinstance(optimizer, torch.optim.SparseAdam) else grad

    def evaluate() -> Any:
        nonlocal calls
        calls += 1
        # Nearly all optimizers begin by calling it, and a subclass may have changed the gradients by then.
        if calls == 1 and all(
            x.grad is not None and memory.same_bits(x, first[path]) for path, x in own.items()
        ):
            return tree.copy(loss)
        assert closure is not None
        with torch.set_grad_enabled(wants_grad):
            value, new = closure(tree.copy(own))
        give(new)
        return value.detach()

    give(grads)
    parameters = inspect.signature(type(optimizer).step).parameters
    takes_closure = "closure" in parameters or any(x.kind is x.VAR_KEYWORD for x in parameters.values())
    if takes_closure and closure is not None:
        optimizer.step(closure=evaluate)
    elif "closure" in parameters and parameters["closure"].default is inspect.Parameter.empty:
        raise ConfigError(
            f"{type(optimizer).__name__} evaluates the loss itself. Give it to pf.make_train_step, alone or "
            "in a chain but not in by_path; or pass its update loss= and closure=, a function from "
            "parameters to their loss and gradient"
        )
    else:
        optimizer.step()
