"""A trained model in CTranslate2's format, for serving."""

import tempfile
from pathlib import Path
from typing import Any

import torch

from purefit import nn
from purefit.checkpoint import Directory
from purefit.errors import ConfigError
from purefit.extend import import_extra
from purefit.nn import Params
from purefit.translation.packing import BOS, EOS, PAD
from purefit.translation.translator import EXTRA_TOKENS, Translator

_POSITIONS = 1024  # CTranslate2 cuts its input there by default
_LINEARS = {"self_attention": ("qkv", "output"), "cross_attention": ("query", "key_value", "output")}


def export(translator: Translator, folder: Directory) -> None:
    """Write the model and its tokenizer to `folder`, which must be new or empty."""
    folder = Path(folder)
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise ConfigError(f"{folder} already exists and is not empty; export to a new folder")
    spec = _specification(translator)
    spec.validate()
    spec.optimize()
    folder.resolve().parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.resolve().parent, prefix=".partial-") as scratch:
        (written := Path(scratch, "model")).mkdir()
        spec.save(str(written))
        name, content = translator.tokenizer.standalone_file()
        (written / name).write_bytes(content)
        written.replace(folder)


def _array(tensor: torch.Tensor) -> Any:
    return tensor.float().numpy(force=True)


def _linear(spec: Any, params: Params) -> None:
    spec.weight, spec.bias = _array(params["weight"]), _array(params["bias"])


def _norm(spec: Any, params: Params) -> None:
    spec.gamma, spec.beta = _array(params["weight"]), _array(params["bias"])


def _specification(translator: Translator) -> Any:
    specs = import_extra("ctranslate2.specs", "export")
    params, model = translator.params, translator.config.model
    spec = specs.TransformerSpec.from_config(
        (model.encoder_layers, model.decoder_layers),
        model.heads,
        pre_norm=model.norm == "pre",
        activation={"gelu": specs.Activation.GELU, "relu": specs.Activation.RELU}[model.activation],
    )
    places = torch.arange(max(_POSITIONS, translator.config.max_length) + EXTRA_TOKENS)
    for stack, ours in ((spec.encoder, params["encoder"]), (spec.decoder, params["decoder"])):
        stack.position_encodings.encodings = _array(nn.sinusoidal_positions(places, model.width))
        if "norm" in ours:
            _norm(stack.layer_norm, ours["norm"])
        for layer, blocks in zip(stack.layer, ours["layers"], strict=True):
            _layer(layer, blocks)
    spec.encoder.embeddings[0].weight = spec.decoder.embeddings.weight = _array(params["embedding"])
    banned = torch.zeros(model.vocabulary).index_fill(0, torch.tensor([PAD, BOS]), -1e4)  # as our search does
    _linear(spec.decoder.projection, {"weight": params["embedding"], "bias": banned})

    names = translator.tokenizer.names()
    spec.register_source_vocabulary(names)
    spec.register_target_vocabulary(names)
    config = spec.config
    config.unk_token, config.eos_token = names[translator.tokenizer.unknown or PAD], names[EOS]
    config.bos_token = config.decoder_start_token = names[BOS]
    config.add_source_eos, config.layer_norm_epsilon = True, 1e-5
    return spec


def _layer(spec: Any, blocks: Params) -> None:
    for name, parts in _LINEARS.items():
        if name in blocks:
            attention = spec.self_attention if name == "self_attention" else spec.attention
            _norm(attention.layer_norm, blocks[name]["norm"])
            for linear, part in zip(attention.linear, parts, strict=True):
                _linear(linear, blocks[name][part])
    _norm(spec.ffn.layer_norm, blocks["feed_forward"]["norm"])
    _linear(spec.ffn.linear_0, blocks["feed_forward"]["expand"])
    _linear(spec.ffn.linear_1, blocks["feed_forward"]["contract"])
