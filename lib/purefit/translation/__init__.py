"""Machine translation with the Transformer of "Attention Is All You Need"."""

from purefit.translation.config import PRESETS, ModelConfig, TrainConfig
from purefit.translation.scores import score
from purefit.translation.training import load, train
from purefit.translation.translator import Translator

__all__ = ["PRESETS", "ModelConfig", "TrainConfig", "Translator", "load", "score", "train"]
