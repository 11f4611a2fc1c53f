"""The Transformer one token at a time, by torch: for a GPU, and for weights that are not in fp32."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from purefit import nn, tree
from purefit.nn import Params
from purefit.translation import model as transformer
from purefit.translation.config import ModelConfig
from purefit.translation.packing import Rows
from purefit.translation.search.network import Array, Step, Token, as_tensor


@dataclass(frozen=True)
class EagerNetwork:
    params: Params
    config: ModelConfig

    def encode(self, source: Rows) -> Tensor:
        source = tree.to_device(source, self.params["embedding"].device)
        layers = transformer.encode(self.params, self.config, source)
        return torch.stack([torch.stack(pair) for pair in layers])

    def step_on(self, source: Array, source_mask: np.ndarray, target: Array) -> Step:
        mask = torch.from_numpy(source_mask).to(as_tensor(source))
        return lambda token: self._step(as_tensor(source), mask, as_tensor(target), token)

    def log_probs(self, states: Array) -> Tensor:
        return functional.linear(as_tensor(states), self.params["embedding"]).log_softmax(-1)

    def search_alone(self, *_: object) -> None:
        return None

    def _step(self, source: Tensor, source_mask: Tensor, target: Tensor, token: Token) -> Tensor:
        table, config, pre_norm = self.params["embedding"], self.config, self.config.norm == "pre"
        ids, places = (torch.from_numpy(x).to(table.device) for x in (token.ids, token.places))
        mask = torch.from_numpy(token.mask).to(table)

        def enter(block: Params, x: Tensor) -> Tensor:
            return nn.layer_norm(block["norm"], x) if pre_norm else x

        def leave(block: Params, x: Tensor, branch: Tensor) -> Tensor:
            return x + branch if pre_norm else nn.layer_norm(block["norm"], x + branch)

        def attend(block: Params, queries: Tensor, memory: Tensor, mask: Tensor) -> Tensor:
            queries = queries.reshape(len(mask), -1, config.heads, memory.shape[-1]).transpose(1, 2)
            mixed = functional.scaled_dot_product_attention(queries, memory[0], memory[1], mask[:, None])
            return nn.linear(block["output"], mixed.transpose(1, 2).reshape(-1, config.width))

        position = nn.sinusoidal_positions(ids.new_full((), token.position), config.width, table.dtype)
        x = position.add(functional.embedding(ids, table), alpha=config.width**0.5)  # [rows, width]
        for layer, own, other in zip(self.params["decoder"]["layers"], target, source, strict=True):
            block = layer["self_attention"]
            parts = nn.linear(block["qkv"], enter(block, x)).unflatten(1, (3, config.heads, -1))
            own[:, places[:, 0], :, places[:, 1]] = parts[:, 1:].to(own.dtype)
            x = leave(block, x, attend(block, parts[:, 0], own, mask))

            block = layer["cross_attention"]
            x = leave(block, x, attend(block, nn.linear(block["query"], enter(block, x)), other, source_mask))

            block = layer["feed_forward"]
            x = leave(block, x, nn.feed_forward(block, enter(block, x), config.activation))
        return enter(self.params["decoder"], x)
