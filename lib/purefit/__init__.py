"""Training as a fold of one pure function over batches. `__init__.pyi` lists the public names.

They load on first use, so that the command line's help need not wait for torch.
"""

import sys
from types import ModuleType

import lazy_loader

from purefit.errors import PurefitError


class _UnsupportedSystemError(PurefitError, ImportError):
    """It has no public name, since nothing can be imported where it is raised."""


if sys.platform not in ("linux", "darwin"):
    raise _UnsupportedSystemError(
        f"purefit runs on Linux and macOS, and this system is {sys.platform!r}. It needs POSIX to keep "
        "checkpoints whole through a crash, and to compile. On Windows, install it under WSL 2"
    )

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)


class _Package(ModuleType):
    def __setattr__(self, name: str, value: object) -> None:
        # Importing the package `purefit.fit` must not hide the function `pf.fit`.
        if not (name == "fit" and isinstance(value, ModuleType)):
            super().__setattr__(name, value)


sys.modules[__name__].__class__ = _Package
