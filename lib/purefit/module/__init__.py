"""Models: pure functions of two trees, and the way to make one from any `nn.Module`."""

from purefit.module.functional import as_model, from_module, trainable_parameters
from purefit.module.model import Model, floating_dtype, freeze, normalize_input, unfreeze

__all__ = [
    "Model",
    "as_model",
    "floating_dtype",
    "freeze",
    "from_module",
    "normalize_input",
    "trainable_parameters",
    "unfreeze",
]
