"""Pure layers: parameters are dicts of tensors, and layers are functions of them."""

from purefit._internal.interception import repeated
from purefit.nn.attention import (
    KeysValues,
    attend,
    cross_attention,
    init_cross_attention,
    init_self_attention,
    project_memory,
    self_attention,
)
from purefit.nn.layers import (
    Activation,
    Params,
    feed_forward,
    init_feed_forward,
    init_layer_norm,
    init_linear,
    layer_norm,
    linear,
    sinusoidal_positions,
)

__all__ = [
    "Activation",
    "KeysValues",
    "Params",
    "attend",
    "cross_attention",
    "feed_forward",
    "init_cross_attention",
    "init_feed_forward",
    "init_layer_norm",
    "init_linear",
    "init_self_attention",
    "layer_norm",
    "linear",
    "project_memory",
    "repeated",
    "self_attention",
    "sinusoidal_positions",
]
