"""The public names of `purefit.translation`."""

from purefit.translation.config import ModelConfig, TrainConfig
from purefit.translation.corpus import Corpus
from purefit.translation.export import export
from purefit.translation.presets import PRESETS
from purefit.translation.runs import load
from purefit.translation.scores import score
from purefit.translation.tokenizer import Tokenizer
from purefit.translation.training import train
from purefit.translation.translator import Translator

__all__ = [
    "PRESETS",
    "Corpus",
    "ModelConfig",
    "Tokenizer",
    "TrainConfig",
    "Translator",
    "export",
    "load",
    "score",
    "train",
]
