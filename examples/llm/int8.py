"""A linear layer whose weights take a quarter of the memory."""

from typing import Any

import torch
from model import linears_of
from torch import nn


class Int8Linear(nn.Module):
    """Keeps int8 weights with a scale for each row, and loads the state of a plain `Linear`."""

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        self.bias = layer.bias
        self._round(layer.weight.detach())
        self._device = layer.weight.device

    def _round(self, weight: torch.Tensor) -> None:
        self._scales = (weight.abs().amax(1) / 127).clamp(min=1e-12).bfloat16()
        self._weight = (weight / self._scales[:, None]).round().clamp(-127, 127).to(torch.int8)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *others: Any) -> None:
        self._round(state.pop(prefix + "weight").to(self._device))
        super()._load_from_state_dict(state, prefix, *others)

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        rows = inputs.flatten(0, -2).bfloat16()
        outputs = torch._weight_int8pack_mm(rows, self._weight, self._scales)
        outputs = outputs.unflatten(0, inputs.shape[:-1]).to(inputs.dtype)
        return outputs if self.bias is None else outputs + self.bias


def quantize(module: nn.Module) -> None:
    for path, layer in linears_of(module).items():
        module.set_submodule(path, Int8Linear(layer))
