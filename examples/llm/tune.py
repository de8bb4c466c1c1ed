"""Teaches each version of the trained weights to answer questions, through one LoRA adapter."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import spillway
import torch
from model import held_out_loss, learn, linears_of, load_model
from text import Tokens, read_paragraphs
from torch import nn

RANK = 8
STEPS_A_VERSION = 8


class Adapter(nn.Module):
    """Adds a product of two thin matrices to each linear layer of `blocks` (Hu et al., 2021)."""

    def __init__(self, blocks: nn.Module) -> None:
        super().__init__()
        self._layers = linears_of(blocks)
        self.detours = nn.ModuleList(map(self._attach, self._layers.values()))

    @staticmethod
    def _attach(layer: nn.Linear) -> nn.Module:
        down = nn.Linear(layer.in_features, RANK, bias=False)
        up = nn.Linear(RANK, layer.out_features, bias=False)
        nn.init.zeros_(up.weight)
        layer.register_forward_hook(lambda _, inputs, output: output + up(down(inputs[0])))
        return nn.Sequential(down, up)

    @torch.no_grad()
    def merged_into(self, weights: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        return weights | {
            f"{path}.weight": layer.weight + up.weight @ down.weight
            for (path, layer), (down, up) in zip(self._layers.items(), self.detours, strict=True)
        }


@spillway.traits(devices=["gpu", "cpu"], outputs="progress", saves=["adapter", "optimizer"])
class FineTune:
    def __init__(self, ctx: spillway.Context, model: str, text: Path | None = None) -> None:
        self.model, self.blocks = load_model(model, ctx.device)
        self.adapter = Adapter(self.blocks).to(ctx.device)
        self.optimizer = torch.optim.AdamW(self.adapter.parameters(), 3e-3)
        examples, held_out = (Tokens(model, each, asked=True) for each in read_paragraphs(text))
        self.examples, self.held_out = examples, held_out.batch(seed=0, rows=8)

    def step(self, task: spillway.Task, ctx: spillway.Context) -> Iterator[dict[str, Any] | None]:
        self.blocks.load_state_dict(task["weights"])
        # The first version is the model as it came, so that there are answers from the start.
        for number in range(STEPS_A_VERSION if task["step"] > 0 else 0):
            batch = self.examples.batch(seed=task["step"] * STEPS_A_VERSION + number)
            learn(self.model, self.optimizer, batch)
            yield None
        yield {"weights": self.adapter.merged_into(self.blocks.state_dict())}
        ctx.emit({"loss": held_out_loss(self.model, self.held_out)}, "progress")
