"""Which network computes a model, and keeping it between calls."""

from typing import Any

import torch

from purefit.nn import Params
from purefit.translation.config import ModelConfig
from purefit.translation.search.eager import EagerNetwork
from purefit.translation.search.network import Network

_LEAST_SHARED_WIDTH = 256  # a narrower model's operations are over before a second thread has begun


class Networks:
    """Those of one model."""

    def __init__(self, params: Params, config: ModelConfig) -> None:
        self._params, self._config = params, config
        self._built: dict[tuple[bool, int], Network] = {}

    def __reduce__(self) -> Any:
        return Networks, (self._params, self._config)  # a session can be neither copied nor pickled

    def suit_the_runtime(self) -> bool:
        table = self._params["embedding"]
        return table.is_cpu and table.dtype == torch.float32

    def get(self, *, int8: bool, threads: int) -> Network:
        if not self.suit_the_runtime():
            return EagerNetwork(self._params, self._config)
        from purefit.translation.search.runtime import RuntimeNetwork  # only now: onnx is slow to import

        threads = threads if self._config.width >= _LEAST_SHARED_WIDTH else 1
        if (int8, threads) not in self._built:
            self._built[int8, threads] = RuntimeNetwork(
                self._params, self._config, int8=int8, threads=threads
            )
        return self._built[int8, threads]
