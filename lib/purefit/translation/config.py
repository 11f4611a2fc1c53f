"""What a translation run can be told. Every field is a flag of `purefit train`.

The command's help is made from this module, so it imports nothing heavy.
"""

import math
import numbers
from dataclasses import dataclass, fields, replace
from typing import Any, Literal, TypeAlias, get_args

from purefit.errors import ConfigError, WrongTypeError

MAX_BEAM = 1024
MAX_CHARACTERS = 100_000  # in a line of a corpus, or one to translate

Tokenize: TypeAlias = Literal["auto", "13a", "none", "intl", "zh", "char"]
Logger: TypeAlias = Literal["tensorboard", "csv", "wandb", "mlflow"]


def check_search(beam: int, length_penalty: float) -> None:
    if not 1 <= beam <= MAX_BEAM:
        raise ConfigError(f"beam must lie between 1 and {MAX_BEAM}, and {beam} does not")
    if not 0 <= length_penalty <= 10:
        raise ConfigError(f"length_penalty must lie between 0 and 10, and {length_penalty} does not")


def _require(config: Any, names: str, low: float, high: float = math.inf) -> None:
    for name in names.split():
        value, is_count = getattr(config, name), config.__dataclass_fields__[name].type is not float
        if not issubclass(type(value), numbers.Real):
            raise WrongTypeError(f"{name} must be a number, not {value!r}")
        if not low <= value < high:
            limit = f" and below {high}" if high < math.inf else "" if is_count else " and finite"
            raise ConfigError(f"{name} must be at least {low}{limit}, not {value}")
        if is_count and value % 1:
            raise ConfigError(f"{name} must be a whole number, not {value}")


def _require_choice(name: str, value: Any, *choices: str) -> None:
    if value not in choices:
        raise ConfigError(f"{name} must be {' or '.join(map(repr, choices))}, not {value!r}")


@dataclass(frozen=True)
class ModelConfig:
    """The Transformer."""

    # The paper's base model, with GELU. The command's help shows its preset's values instead.
    vocabulary: int = 37_000
    """Subwords for both languages together. A small corpus may yield fewer, and a tokenizer of your
    own keeps its size."""
    width: int = 512
    """Features for each token."""
    heads: int = 8
    """Attention heads. They must divide the width."""
    feed_forward: int = 2048
    """Hidden features of the feed-forward blocks."""
    encoder_layers: int = 6
    decoder_layers: int = 6
    norm: Literal["post", "pre"] = "post"
    """Normalise after each skip connection, as the paper does, or before each block."""
    activation: Literal["gelu", "relu"] = "gelu"
    dropout: float = 0.1
    """On the embeddings and on each block's output."""

    def __post_init__(self) -> None:
        _require(self, "vocabulary width heads feed_forward encoder_layers decoder_layers", 1)
        _require(self, "dropout", 0, 1)
        if self.width % self.heads:
            raise ConfigError(f"heads ({self.heads}) must divide width ({self.width})")
        _require_choice("norm", self.norm, "post", "pre")
        _require_choice("activation", self.activation, "gelu", "relu")


@dataclass(frozen=True)
class TrainConfig:
    """All that decides a run's result, but for the corpus."""

    model: ModelConfig
    steps: int
    """Updates in all. A finished run goes on if it is given more."""
    batch_tokens: int
    """Tokens a side in one update, padding included."""
    max_length: int
    """Tokens in a sentence, with its end mark. Training drops longer pairs."""
    learning_rate: float
    """The peak."""
    warmup_steps: int
    """Updates until the peak."""
    micro_batch_tokens: int | None = None
    """The most tokens a side to compute at once, on all ranks together. Fewer need less memory."""
    weight_decay: float = 0.0
    """Decoupled, as in AdamW."""
    label_smoothing: float = 0.1
    average_decay: float = 0.999
    """Of the moving average of the weights, which is what translates. 0 takes the last weights."""
    beam: int = 4
    """The run's default for translating."""
    length_penalty: float = 0.6
    """The run's default for translating."""
    tokenize: Tokenize = "auto"
    """How BLEU splits words: auto suits the script of the references, and none is for tokenised text."""
    seed: int = 0
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    """auto takes bf16 where the device has instructions for it, and a resumed run keeps its own."""
    valid_every: int = 1000
    """Updates between validations."""
    keep: int = 3
    """How many of the newest checkpoints stay, beside the best."""
    languages: tuple[str, str] = ("en", "de")
    """The source's and the target's name in a table, or in the data set."""
    dataset: Literal["multi30k", "wmt14"] = "multi30k"
    """What to download if no files are given."""
    optimizer: Literal["adam", "muon"] = "adam"
    """muon is for the layers' matrices, and leaves the embedding, biases and norms to Adam."""
    decay_steps: int | None = None
    """The rate falls in a straight line to zero at this step, and a longer run then repeats the cycle. With
    None it falls with the inverse square root of the step."""
    patience: int | None = None
    """Stop after so many validations in a row without a better score."""
    stop_on: Literal["bleu", "loss"] = "bleu"
    """The score that patience watches."""
    loggers: tuple[Logger, ...] = ()
    """Where else the history goes. tensorboard and csv write to the run's folder."""
    r_drop: float = 0.0
    """Above 0, each batch passes twice, and the loss draws the two predictions together with this weight."""
    softmax_samples: int | None = None
    """Train on the logits of only so many subwords: those in the batch, and a draw of the others."""

    def __post_init__(self) -> None:
        _require(self, "steps warmup_steps valid_every keep", 1)
        if self.micro_batch_tokens is not None:
            _require(self, "micro_batch_tokens", self.max_length)
        if self.decay_steps is not None and self.decay_steps <= self.warmup_steps:
            raise ConfigError(
                f"decay_steps ({self.decay_steps}) must be more than warmup_steps ({self.warmup_steps}); "
                "for so short a run, lower --warmup-steps too"
            )
        for name in ("patience", "softmax_samples"):
            if getattr(self, name) is not None:
                _require(self, name, 1)
        _require_choice("optimizer", self.optimizer, "adam", "muon")
        _require_choice("stop_on", self.stop_on, "bleu", "loss")
        for logger in self.loggers:
            _require_choice("each of loggers", logger, *get_args(Logger))
        if self.languages[0] == self.languages[1]:
            raise ConfigError(f"languages must be two different names, not {self.languages}")
        _require(self, "max_length", 2)
        _require(self, "batch_tokens", self.max_length)
        _require(self, "learning_rate weight_decay r_drop", 0)
        if self.r_drop and not self.model.dropout:
            raise ConfigError(
                "r_drop compares two dropout masks, so it needs a dropout above 0; --r-drop 0 turns it off"
            )
        _require(self, "label_smoothing average_decay", 0, 1)
        _require(self, "seed", 0, 2**63)
        check_search(self.beam, self.length_penalty)

    @property
    def accumulates(self) -> bool:
        return self.micro_batch_tokens is not None and self.micro_batch_tokens < self.batch_tokens

    @property
    def part_tokens(self) -> int | None:
        """The size of a micro-batch, or `None` if an update is computed whole."""
        return self.micro_batch_tokens if self.accumulates else None


MODEL_SETTINGS = tuple(field.name for field in fields(ModelConfig))


def changed(config: TrainConfig, **settings: Any) -> TrainConfig:
    """`dataclasses.replace`, which also takes the model's settings by their own names."""
    of_model = {name: settings.pop(name) for name in MODEL_SETTINGS if name in settings}
    if unknown := settings.keys() - {field.name for field in fields(config)}:
        raise ConfigError(f"there is no setting {min(unknown)!r}")
    return replace(config, model=replace(settings.pop("model", config.model), **of_model), **settings)
