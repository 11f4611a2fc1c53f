"""Noticing that something which a trace has frozen has changed."""

import itertools
import operator
from collections import Counter
from typing import Any

from torch import Tensor

from purefit._internal.reads import PLAIN, Read, is_same
from purefit.compiler.arguments import signature


class Guards:
    """Watches the Python values that a function read, and the tensors that it captured from outside.

    A captured tensor is an input of the program, so it may be written to or replaced by one of its kind.
    """

    def __init__(self, reads: list[Read], captured: list[Any]) -> None:
        self.captured, self._reads = captured, reads
        self._getters = [read.get for read in reads]
        self._values = [read.get() for read in reads]
        self._holders = Counter(id(value) for value in self._values if isinstance(value, Tensor))
        self._signatures = self._captured_signatures()

    def _captured_signatures(self) -> list[Any]:
        return [signature(x) for x in self.captured if isinstance(x, Tensor)]

    def changed(self) -> str | None:
        """The name of something that has changed, if anything has."""
        now = list(map(operator.call, self._getters))
        for index in itertools.compress(itertools.count(), map(operator.is_not, now, self._values)):
            old, new = self._values[index], now[index]
            if isinstance(old, Tensor) and isinstance(new, Tensor) and self._holders[id(old)] <= 1:
                if signature(old) != signature(new):
                    return self._reads[index].name
                self.captured[:] = [new if one is old else one for one in self.captured]
                self._holders.pop(id(old), None)
                self._values[index] = new
            elif not is_same(old, new):
                return self._reads[index].name
        if self.captured and self._captured_signatures() != self._signatures:
            return "the shape or dtype of a tensor outside the arguments"
        return None

    def plain_values(self) -> list[str]:
        """The numbers and text that the user's code names, as another process would give them too."""
        pairs = zip(self._reads, self._values, strict=True)
        return sorted(repr(x) for read, x in pairs if isinstance(x, PLAIN) and read.by_user)
