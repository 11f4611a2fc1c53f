"""The errors and warnings that callers may want to catch by type."""

import importlib
import numbers
from typing import Any


class PurefitError(Exception):
    """A fault in the input or the surroundings, with a message that is meant for the user."""


class CheckpointError(PurefitError):
    """A checkpoint cannot be written, or does not fit the tree that it should fill."""


class DamagedCheckpointError(CheckpointError):
    """A checkpoint's files are missing or do not match their checksums."""


class RunFolderError(PurefitError):
    """A run folder is in use, or belongs to another run."""


class ConfigError(PurefitError, ValueError):
    """A setting has a value that cannot work."""


class DataError(PurefitError, ValueError):
    """Data cannot be read or cannot be trained on."""


class WrongTypeError(PurefitError, TypeError):
    """An argument, or what a function of the user's returned, is of the wrong kind."""


class OutOfRangeError(PurefitError, IndexError):
    """There is no batch or member with that number."""


class UnknownNameError(PurefitError, KeyError):
    """There is no result with that name."""


class TransformError(PurefitError, RuntimeError):
    """Code does something that cannot be vmapped, differentiated or repeated to the bit."""


class DivergedError(PurefitError):
    """Gradients were not finite for many steps in a row, or for a large share of the steps.

    Attributes:
        culprit: The `pf.Culprit` that running a failed step again has shown, or `None`.
    """

    culprit: Any = None


class NonFiniteDataError(DivergedError, DataError):
    """NaN or infinity in the data made many gradients non-finite."""


class DonatedError(PurefitError, RuntimeError):
    """A tensor was used after its memory had been donated."""


class RecompileError(PurefitError, RuntimeError):
    """A jitted function keeps meeting arguments that need a new compilation."""


class MissingExtraError(PurefitError, ImportError):
    """A feature needs a package that is not installed by default."""


class EagerWarning(UserWarning):
    """A jitted function, or a part of it, runs without being compiled."""


def require_positive(**settings: float | None) -> None:
    """Refuse a setting that is given and is not a number above zero."""
    for name, value in settings.items():
        if value is not None and not isinstance(value, numbers.Real):
            raise WrongTypeError(f"{name} must be a number, not {value!r}")
        if value is not None and not value > 0:
            raise ConfigError(f"{name} must be above zero, not {value}")


def require_count(**settings: int | None) -> None:
    """Refuse a setting that is given and is not a whole number above zero."""
    require_positive(**settings)
    for name, value in settings.items():
        if value is not None and value % 1 > 0:
            raise ConfigError(f"{name} must be a whole number, not {value}")


def import_extra(module: str, extra: str) -> Any:
    """A module that one of purefit's extras brings."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        package = (error.name or module).partition(".")[0]
        raise MissingExtraError(f"this needs purefit's {extra!r} extra: pip install {package}") from error
