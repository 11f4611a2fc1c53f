"""Training as a fold of one pure function over batches. `purefit.api` lists the public names."""

from typing import TYPE_CHECKING

from purefit import lazy

if TYPE_CHECKING:
    from purefit.api import *  # noqa: F403

lazy.defer(__name__, namesakes=("jit", "supervised"))
