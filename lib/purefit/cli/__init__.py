"""The `purefit` command."""

import os
import sys
import warnings
from collections.abc import Sequence

from purefit.cli.messages import tell
from purefit.cli.parsing import UsageError, parse
from purefit.errors import PurefitError


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command, and give its exit status."""
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_: tell(f"purefit: warning: {message}")
        try:
            name, flags = parse(sys.argv[1:] if arguments is None else arguments)
            from purefit.cli import commands  # only now, so that help and refusals do not wait for torch

            commands.run(name, flags)
        except BrokenPipeError:  # the reader, such as `head`, has all that it wants
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 141
        except (PurefitError, OSError) as error:
            tell(f"purefit: error: {error}")
            return 2 if isinstance(error, UsageError) else 1
        except KeyboardInterrupt:
            tell("purefit: interrupted")
            return 130
    return 0
