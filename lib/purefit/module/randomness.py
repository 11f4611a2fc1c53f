"""Making the random operations of a module or a loss function draw from a key.

Those that are routed here give the same values eager, compiled and under `vmap`. Any other one draws from a
global generator, which is seeded from the key. That works eager and under `pf.jit`.
"""

import itertools
import math
import re
import traceback
import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar, Token
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from purefit import random
from purefit._internal import autograd, interception, seeding, torch_private
from purefit._internal.context import setting
from purefit.errors import TransformError
from purefit.module import writes
from purefit.nn.attention_dropout import explicit, fused
from purefit.random import Key

# Every name under which a draw from torch's generator reaches a mode. The routes below catch most calls.
_RANDOM = (
    r"_?(rand|randn|randint|randperm|random|bernoulli|binomial|cauchy|exponential|geometric|multinomial"
    r"|poisson|(log_)?normal|(kaiming_)?uniform|sample_dirichlet|standard_gamma|rrelu.*|.*dropout"
    r"|fractional_max_pool.*|(svd|pca)_lowrank)(_like|_)?(\..*)?"
)
_KEYS_AT_ONCE = 32
_LOSS_SALT = 0x6C6F7373_6B657973  # a loss passes its key on to the model, whose draws must be others


def draws(name: str, args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether this call of one of torch's functions draws random numbers."""
    if name in seeding.RECURRENT:
        return seeding.drops_between_layers(args)
    if name in ("scaled_dot_product_attention", "multi_head_attention_forward"):
        return any(type(rate) is float and rate for rate in (*args, kwargs.get("dropout_p")))
    return (
        re.fullmatch(_RANDOM, name) is not None and kwargs.get("training", True) and kwargs.get("p", 1) != 0
    )


class KeyedRandomness(TorchFunctionMode):
    """While it is entered, each random operation takes the next of the keys that come from `key`.

    With `refuses_others`, an operation that would draw from torch's generator raises.
    """

    def __init__(self, key: Key, draws: int = 0, *, refuses_others: bool = False) -> None:
        super().__init__()
        self.key, self.draws, self.refuses_others = key, draws, refuses_others
        self.interceptor = interception.current()
        self._blocks: dict[int, Tensor] = {}
        self._tokens: list[Token[KeyedRandomness | None]] = []

    def __enter__(self) -> "KeyedRandomness":
        self._tokens.append(_active.set(self))
        return super().__enter__()  # type: ignore[no-untyped-call]

    def __exit__(self, *error: Any) -> None:
        _active.reset(self._tokens.pop())
        super().__exit__(*error)  # type: ignore[no-untyped-call]

    def is_at_hand(self) -> bool:
        """False inside a jitted function that was called meanwhile: its program would keep this one key."""
        return self.interceptor is interception.current()

    def next_key(self) -> Key:
        """Keys are made in blocks, so that the code of equal layers differs in no constant."""
        self.draws += 1
        block, index = divmod(self.draws, _KEYS_AT_ONCE)
        if block not in self._blocks:
            numbers = torch.arange(_KEYS_AT_ONCE, device=self.key.device) + block * _KEYS_AT_ONCE
            self._blocks[block] = random.fold_in(self.key, numbers)
        return self._blocks[block][index]

    def __torch_function__(self, func: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if name == "empty" and torch.func.debug_unwrap(self.key).ndim:
            empty = func(*args, **kwargs)  # under `vmap`, each member may fill it with its own draw
            return self.key.new_empty(empty.shape, dtype=empty.dtype, device=empty.device)
        if (name in _COMPOSITE or name in _ROUTES) and self.is_at_hand() and not _may_be_recomputed():
            if name in _COMPOSITE and func is _COMPOSITE[name][0]:
                with self:  # a mode is switched off inside the functions that it handles
                    return _COMPOSITE[name][1](*args, **kwargs)
            if name in _ROUTES and kwargs.get("generator") is None and kwargs.get("out") is None:
                result = _ROUTES[name](self.next_key, *args, **kwargs)
                if result is not None:
                    return result
        if self.refuses_others and draws(name, args, kwargs):
            raise TransformError(f"{name} draws from torch's global generator; compile it with pf.jit")
        result = func(*args, **kwargs)
        # One mode sees every operation already, and a second would cost as much again.
        if name in ("__get__", "__set__"):
            writes.note_access(func, args[0], result)
        elif name == "register_hook":
            autograd.note_hook()
        return result


@contextmanager
def following(key: Key) -> Iterator[None]:
    """Within it, every draw follows from `key`, and the global generators stay as they were."""
    with seeding.seeded_by_key(key) as is_seeded, KeyedRandomness(key, refuses_others=not is_seeded):
        yield


@contextmanager
def in_loss(key: Key) -> Iterator[None]:
    """`following`, around a loss function or a part of one. A loss that needs no key may be given none."""
    if not isinstance(key, Tensor) or key.dtype != torch.int64 or key.ndim or key is _loss_key.get():
        yield
        return
    with setting(_loss_key, key), following(key ^ _LOSS_SALT):
        yield


_active: ContextVar[KeyedRandomness | None] = ContextVar("active", default=None)
_loss_key: ContextVar[Key | None] = ContextVar("loss_key", default=None)
_repeatable_hook: ContextVar[Any] = ContextVar("repeatable_hook", default=None)


def _may_be_recomputed() -> bool:
    """Whether the caller is in a checkpointed block, in its first run or its second.

    The second run finds the global generators as the first did, but would not find its keys.
    """
    if not autograd.is_recording():
        return False
    if not torch.is_grad_enabled() and _is_inside_function():  # the first run of a reentrant checkpoint
        return True
    hook, repeatable = torch_private.saved_tensor_hook(), _repeatable_hook.get()
    return hook is not repeatable or (repeatable is None and autograd.is_in_backward())


def _is_inside_function() -> bool:
    """Whether an `autograd.Function` encloses the caller. Its `forward`, unlike a module's, has no `self`."""
    codes = (frame.f_code for frame, _ in traceback.walk_stack(None))
    return any(code.co_name == "forward" and code.co_varnames[:1] != ("self",) for code in codes)


def repeatable(block: Callable[..., Any]) -> Callable[..., Any]:
    """A block for `checkpoint` whose draws take the keys that they would without it, in each of its runs."""
    if _may_be_recomputed():
        return block
    outer, runs = _active.get(), itertools.count()
    outer = outer if outer and outer.is_at_hand() else None
    drawn = outer.draws if outer else 0

    def run(*args: Any) -> Any:
        again = KeyedRandomness(outer.key, drawn) if next(runs) and outer else nullcontext()
        with setting(_repeatable_hook, torch_private.saved_tensor_hook()), again:
            return block(*args)

    return run


def _without_dispatch(fn: Any) -> Any:
    """A Python function of torch's that runs its body, and does not hand itself to the mode again."""
    body = types.FunctionType(fn.__code__, fn.__globals__ | _NO_DISPATCH, fn.__name__, fn.__defaults__)
    body.__kwdefaults__ = fn.__kwdefaults__
    return body


def _never(*arguments: Any) -> bool:
    return False


_NO_DISPATCH = {f"has_torch_function{kind}": _never for kind in ("", "_unary", "_variadic")}
_COMPOSITE = {
    name: (getattr(functional, name), _without_dispatch(getattr(functional, name)))
    for name in ("multi_head_attention_forward", "gumbel_softmax", "dropout1d", "dropout2d", "dropout3d")
}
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
    scale = 1 / math.sqrt(query.shape[-1]) if scale is None else scale
    dropout_key = next_key().to(query.device)
    call = explicit.Attention(query, key, value, attn_mask, dropout_key, dropout_p, is_causal, scale)
    return fused.attend(call) if fused.takes(call) else explicit.attend(call)


def _device(options: dict[str, Any]) -> torch.device:
    return torch.device(options.get("device") or torch.get_default_device())


def _factory(draw: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def make(next_key: NextKey, *size: Any, **options: Any) -> Tensor:
        shape = size[0] if size and isinstance(size[0], (tuple, list)) else options.get("size", size)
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
    return x.copy_(random.uniform(next_key().to(x.device), x.shape, *bounds, dtype=x.dtype))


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
