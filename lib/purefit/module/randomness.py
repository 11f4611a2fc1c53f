"""Making a module's random operations draw from a key.

Those that are routed here give the same values eager, compiled and under `vmap`. Any other one draws from a
global generator, which `from_module` seeds from the key. That works only in eager code.
"""

import math
import re
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from purefit import _torch, autograd, random
from purefit.random import Key

# Every name under which a draw from torch's generator reaches a mode. The routes below catch most calls.
_RANDOM = (
    r"_?(rand|randn|randint|randperm|random|bernoulli|binomial|cauchy|exponential|geometric|multinomial"
    r"|poisson|(log_)?normal|(kaiming_)?uniform|sample_dirichlet|standard_gamma|rrelu.*|.*dropout"
    r"|fractional_max_pool.*|(svd|pca)_lowrank)(_like|_)?(\..*)?"
)


@_torch.run_while_tracing
def _is_random(name: str) -> bool:
    return re.fullmatch(_RANDOM, name) is not None


class KeyedRandomness(TorchFunctionMode):
    """While it is entered, each random operation takes the next of the keys that come from `key`."""

    def __init__(self, key: Key) -> None:
        super().__init__()
        self.key = key
        self.draws = 0
        if torch.compiler.is_dynamo_compiling():
            _torch.show_to_modes(_RANDOM)
            if _torch.inside_traced_checkpoint():
                _refuse_gradient_of_checkpoint()

    def next_key(self) -> Key:
        self.draws += 1
        return random.fold_in(self.key, self.draws)

    def __torch_function__(self, func: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if autograd.is_recording() and _torch.may_be_recomputed():
            # A second run finds the global generators as the first did, but would not find its keys.
            return func(*args, **kwargs)
        if name == _torch.CHECKPOINT:
            _refuse_gradient_of_checkpoint()
            return func(self._around(args[0]), *args[1:], **kwargs)
        if name == "unflatten" and torch.compiler.is_compiling():  # Dynamo cannot trace the method here
            return torch.unflatten(*args, **kwargs)
        if name in _COMPOSITE and func is _COMPOSITE[name][0]:
            with self:  # a mode is switched off inside the functions that it handles
                return _COMPOSITE[name][1](*args, **kwargs)
        if name == "empty" and _torch.inside_vmap():  # so that each member can fill it with its own draw
            empty = func(*args, **kwargs)
            return self.key.new_empty(empty.shape, dtype=empty.dtype, device=empty.device)
        if name in _ROUTES and kwargs.get("generator") is None and kwargs.get("out") is None:
            result = _ROUTES[name](self.next_key, *args, **kwargs)
            if result is not None:
                return result
        if torch.compiler.is_compiling() and _is_random(name) and kwargs.get("training", True):
            raise RuntimeError(f"{name} draws from torch's global generator")
        return func(*args, **kwargs)

    def _around(self, block: Any) -> Any:
        def keyed(*args: Any, **kwargs: Any) -> Any:
            with self:
                return block(*args, **kwargs)

        return keyed


def _refuse_gradient_of_checkpoint() -> None:
    """Eager `torch.func.grad` refuses it too. Where Dynamo does not, the masks would not be autograd's."""
    if torch.is_grad_enabled() and _torch.inside_grad():
        raise RuntimeError("torch.func cannot differentiate a checkpointed block")


def _without_dispatch(fn: Any) -> Any:
    """A Python function of torch's that runs its body, and does not hand itself to the mode again."""
    names = fn.__globals__ | _NO_DISPATCH | _torch.TRACEABLE_CHECKS
    body = types.FunctionType(fn.__code__, names, fn.__name__, fn.__defaults__)
    body.__kwdefaults__ = fn.__kwdefaults__
    return body


def _never(*arguments: Any) -> bool:
    return False


_NO_DISPATCH = {f"has_torch_function{kind}": _never for kind in ("", "_unary", "_variadic")}
_COMPOSITE = {
    name: (getattr(functional, name), _without_dispatch(getattr(functional, name)))
    for name in ("multi_head_attention_forward", "gumbel_softmax", "dropout1d", "dropout2d", "dropout3d")
}
# These hand themselves to a mode in eager code, and not while they are traced.
_COMPOSITE["normal_"] = nn.init.normal_, lambda tensor, **named: tensor.normal_(**named)
_COMPOSITE["uniform_"] = nn.init.uniform_, lambda tensor, a, b, **named: tensor.uniform_(a, b, **named)

# Each route takes `next_key` and the operation's own arguments. `None` leaves the call to torch.
NextKey = Callable[[], Key]


def _dropout(
    next_key: NextKey,
    input: Tensor,
    p: float = 0.5,
    training: bool = True,
    inplace: bool = False,
    **named: Any,
) -> Tensor:
    if not named.get("train", training) or p == 0:
        return input
    dropped = random.dropout(next_key(), input, p)
    return input.copy_(dropped) if inplace else dropped


def _feature_dropout(next_key: NextKey, input: Tensor, p: float, train: bool) -> Tensor:
    channels = input.new_ones(*input.shape[:2], *[1] * (input.ndim - 2))
    return input * random.dropout(next_key(), channels, p) if train and p > 0 else input


def _attention(
    next_key: NextKey,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor | None:
    if dropout_p == 0:
        return None
    if enable_gqa:
        key, value = (x.repeat_interleave(query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    scores = query @ key.mT * (1 / math.sqrt(query.shape[-1]) if scale is None else scale)
    if is_causal:
        allowed = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).tril()
        scores = scores.masked_fill(~allowed, -torch.inf)
    if attn_mask is not None:
        scores = (
            scores.masked_fill(~attn_mask, -torch.inf)
            if attn_mask.dtype == torch.bool
            else scores + attn_mask
        )
    blind = (scores == -torch.inf).all(-1, keepdim=True)  # as in torch, such a query gets zeros
    weights = scores.masked_fill(blind, 0).softmax(-1).masked_fill(blind, 0)
    return random.dropout(next_key(), weights.to(value.dtype), dropout_p) @ value


def _device(options: dict[str, Any]) -> torch.device:
    return torch.empty(0, device=options.get("device")).device  # Dynamo cannot ask for the default


def _factory(draw: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def make(next_key: NextKey, *size: Any, **options: Any) -> Tensor:
        shape = size[0] if size and not isinstance(size[0], int) else options.get("size", size)
        key = next_key().to(_device(options))
        return draw(key, shape, dtype=options.get("dtype") or torch.get_default_dtype())

    return make


def _like(draw: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def make(next_key: NextKey, input: Tensor, **options: Any) -> Tensor:
        key = next_key().to(options.get("device") or input.device)
        return draw(key, input.shape, dtype=options.get("dtype") or input.dtype)

    return make


_rand_like, _randn_like = _like(random.uniform), _like(random.normal)


def _bernoulli(next_key: NextKey, input: Tensor, p: float | Tensor | None = None, **_: Any) -> Tensor:
    key = next_key().to(input.device)
    return random.bernoulli(key, input if p is None else p, input.shape).to(input.dtype)


def _fill_bernoulli(next_key: NextKey, x: Tensor, p: float | Tensor = 0.5, **_: Any) -> Tensor:
    return x.copy_(_bernoulli(next_key, x, p))


def _fill_uniform(next_key: NextKey, x: Tensor, *bounds: float, **named: Any) -> Tensor | None:
    if named.keys() - {"generator"} or len(bounds) == 1:
        return None
    low, high = bounds or (0.0, 1.0)
    return x.copy_(low + (high - low) * _rand_like(next_key, x))


def _fill_normal(next_key: NextKey, x: Tensor, mean: float = 0.0, std: float = 1.0, **_: Any) -> Tensor:
    return x.copy_(mean + std * _randn_like(next_key, x))


def _fill_exponential(next_key: NextKey, x: Tensor, lambd: float = 1.0, **_: Any) -> Tensor:
    return x.copy_(-torch.log1p(-_rand_like(next_key, x)).clamp(max=-torch.finfo(x.dtype).tiny) / lambd)


def _randperm(next_key: NextKey, n: int, **options: Any) -> Tensor:
    key = next_key().to(_device(options))
    return random.permutation(key, n).to(options.get("dtype") or torch.int64)


_ROUTES: dict[str, Callable[..., Tensor | None]] = {
    "dropout": _dropout,
    "feature_dropout": _feature_dropout,
    "scaled_dot_product_attention": _attention,
    "rand": _factory(random.uniform),
    "randn": _factory(random.normal),
    "rand_like": _rand_like,
    "randn_like": _randn_like,
    "randperm": _randperm,
    "bernoulli": _bernoulli,
    "bernoulli_": _fill_bernoulli,
    "uniform_": _fill_uniform,
    "normal_": _fill_normal,
    "exponential_": _fill_exponential,
}
