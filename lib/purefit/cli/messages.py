"""What the commands say beside their results."""

import sys

from purefit._internal.text import printable


def tell(line: str) -> None:
    print(printable(line), file=sys.stderr)
