"""Which layers of a module are in training mode while it trains."""

from collections.abc import Collection

from torch import nn


def training_layers(module: nn.Module) -> set[int]:
    """The ids of the layers that train.

    A layer that the user has put in eval mode stays so. But eval mode is no choice where the whole module is
    in it, or a pretrained part with weights to train: evaluating and `from_pretrained` leave them so.
    """
    layers = list(module.modules())
    before = [layer.training for layer in layers]
    parts = list(filter(_is_as_loaded, layers)) if any(before) else [module]
    may_train = {id(layer) for part in parts for layer in part.modules()}
    may_train.update(id(layer) for layer in layers if layer.training)
    try:
        module.train()  # a module's own `train` may keep some of its layers out
        return may_train.intersection(id(layer) for layer in layers if layer.training)
    finally:
        for layer, mode in zip(layers, before, strict=True):
            layer.training = mode


def _is_as_loaded(layer: nn.Module) -> bool:
    is_pretrained = hasattr(type(layer), "from_pretrained") and not isinstance(
        layer, (nn.Embedding, nn.EmbeddingBag)
    )
    return is_pretrained and not layer.training and any(x.requires_grad for x in layer.parameters())


def frozen_layers(module: nn.Module, paths: dict[int, str], frozen: Collection[str]) -> set[int]:
    """The ids of the layers that `pf.freeze` puts in eval mode. `paths` has that of each tensor by its id.

    They are the parts whose parameters are all frozen, and the norms whose statistics are.
    """
    found = set[int]()
    for layer in module.modules():
        own = [paths.get(id(x)) for x in layer.parameters()]
        statistics = getattr(layer, "running_mean", None)
        if statistics is not None:
            found.update([id(layer)] if paths.get(id(statistics)) in frozen else [])
        elif own and all(path in frozen for path in own):
            found.update(id(one) for one in layer.modules() if getattr(one, "running_mean", None) is None)
    return found
