"""Which operations go into generated loops. All others are calls of a library."""

import operator

import torch
from torch.fx import Node

from purefit.compiler import sizes
from purefit.compiler.layouts import Layout, layout

# Beside those that torch tags as pointwise. None of them indexes by a tensor's values: generated code
# could only abort the process for an index out of range, where ATen raises an error.
_CREATING = """arange full full_like zeros zeros_like ones ones_like scalar_tensor empty empty_like
    empty_strided new_empty new_empty_strided new_full new_ones new_zeros fill zero"""
_MOVING = """_to_copy copy clone realize cat stack flip constant_pad_nd tril triu repeat slice_backward
    select_backward masked_fill where threshold_backward gelu gelu_backward silu_backward hardtanh
    hardtanh_backward leaky_relu leaky_relu_backward elu elu_backward softplus softplus_backward hardswish
    hardswish_backward hardsigmoid hardsigmoid_backward mish mish_backward native_dropout_backward rsub
    __rshift__ __lshift__ floor_divide"""
_REDUCING = """sum mean max min amax amin all any argmax argmin var var_mean linalg_vector_norm logsumexp
    _softmax _log_softmax _safe_softmax _softmax_backward_data _log_softmax_backward_data native_layer_norm
    native_layer_norm_backward native_group_norm native_group_norm_backward native_batch_norm
    _native_batch_norm_legit_functional native_batch_norm_backward mse_loss mse_loss_backward"""
_REDUCTIONS, NAMED = frozenset(_REDUCING.split()), frozenset(f"{_CREATING} {_MOVING} {_REDUCING}".split())
PURE_BATCH_NORM, LOG_SOFTMAX_BACKWARD = "_native_batch_norm_legit_functional", "_log_softmax_backward_data"
_DIVIDING = ("div", "floor_divide", "remainder", "fmod")  # an integer zero would end the process
# Inductor calls ATen for these.
_UNSUPPORTED = ("special_", "digamma", "polygamma", "igamma", "i0", "angle", "frexp", "ldexp", "gcd", "lcm")
_DTYPES = (torch.float64, torch.float32, torch.bfloat16, torch.float16, torch.bool, torch.uint8, torch.int8)
_DTYPES += (torch.int16, torch.int32, torch.int64)  # type: ignore[assignment]
_MOST_INPUTS = 16  # each input of `cat` is a loop to compile


def name_of(node: Node) -> str:
    """That of an operator without its overload, or "" for any other target."""
    return node.target.overloadpacket.__name__ if hasattr(node.target, "overloadpacket") else ""


def is_reduction(node: Node) -> bool:
    return name_of(node) in _REDUCTIONS


def is_elementwise(node: Node) -> bool:
    """Whether each element of its result follows from those at the same place in its arguments."""
    is_tagged = torch.Tag.pointwise in getattr(node.target, "tags", ())
    return is_tagged or name_of(node) in ("_to_copy", "copy", "where", "masked_fill")


def _gathers_in_range(node: Node) -> bool:
    if (
        name_of(node) != "gather"
        or (index := node.all_input_nodes[-1]).target is not torch.ops.aten.clamp.default
    ):
        return False
    return index.args[1:] == (0, layout(node.all_input_nodes[0]).shape[node.args[1]] - 1)


def is_fusible(node: Node) -> bool:
    name, inputs = name_of(node), node.all_input_nodes
    pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ()) and node.target.namespace == "aten"  # type: ignore[union-attr]
    if not (pointwise or name in NAMED or _gathers_in_range(node)) or name.startswith(_UNSUPPORTED):
        return False
    if name == "slice_backward" and sizes.symbols_in(node.args[3:]):  # Inductor needs numbers for its bounds
        return False
    results = layout(node) if isinstance(layout(node), list) else [layout(node)]
    results = [one for one in results if isinstance(one, Layout)]
    if name in _DIVIDING and isinstance(node.args[1], Node) and not results[0].dtype.is_floating_point:
        return False
    layouts = [results[0], *map(layout, inputs)]
    plain = all(one.dtype in _DTYPES and one.numel and one.device == layouts[0].device for one in layouts)
    return plain and len(inputs) <= _MOST_INPUTS


def is_item(node: Node) -> bool:
    """Whether `node` picks one of several results."""
    return node.target is operator.getitem
