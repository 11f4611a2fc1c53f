"""The gradient of a convolution's weight from the input's patches, where oneDNN computes it slowly."""

from typing import Any

from torch import Tensor
from torch.nn import functional

from purefit._internal import torch_private
from purefit.compiler import rules, sizes
from purefit.compiler.rewriting import Rewriter

_FEW_PLACES = 2  # in all of a batch's output images, for each output channel


def backward(rewriter: Rewriter, grad: Tensor, x: Tensor, weight: Tensor, *options: Any) -> Any:
    """A depthwise convolution sums products in a generated loop.

    A wide one on small images takes a matrix product. oneDNN would spend its time on copies of that gradient.
    """
    _, stride, padding, dilation, transposed, _, groups, wanted = options
    is_plain = x.ndim == 4 and x.numel() and not transposed and set(dilation) == {1} and wanted[1]
    is_depthwise = weight.shape[:2] == (groups, 1) and groups > 1
    is_wide = groups == 1 and sizes.typical(grad.numel()) <= _FEW_PLACES * len(weight) ** 2
    if not (is_plain and (is_depthwise or is_wide)):
        return rules.convolution_backward(rewriter, grad, x, weight, *options)

    (high, wide), (down, right) = ((list(pair) * 2)[:2] for pair in (padding, stride))
    padded = torch_private.store_operator()(
        functional.pad(x.permute(0, 2, 3, 1), (0, 0, wide, wide, high, high))
    )
    patches = padded.unfold(1, weight.shape[2], down).unfold(
        2, weight.shape[3], right
    )  # [N, H, W, C, kH, kW]
    grads = grad.permute(0, 2, 3, 1)
    if is_depthwise:  # the channels come last, so that the loop's vectors run along them
        products = patches.permute(4, 5, 0, 1, 2, 3) * torch_private.store_operator()(grads)
        of_weight = products.sum((2, 3, 4)).permute(2, 0, 1)[:, None]
    else:
        of_weight = (grads.flatten(0, 2).T @ patches.flatten(3).flatten(0, 2)).view(weight.shape)
    of_x = None
    if wanted[0]:
        of_x = rules.convolution_backward(rewriter, grad, x, weight, *options[:-1], [True, False, False])[0]
    return of_x, of_weight, grads.sum((0, 1, 2)) if wanted[2] else None
