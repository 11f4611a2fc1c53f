"""Machine translation with the Transformer of "Attention Is All You Need"."""

from typing import TYPE_CHECKING

from purefit import lazy

if TYPE_CHECKING:
    from purefit.translation.api import *  # noqa: F403

lazy.defer(__name__, namesakes=("export",))
