"""Applies each sequence's own LoRA adapter within one packed batch."""

import functools
import itertools
import weakref
from collections.abc import Iterable
from typing import Any

import torch

from spillway.llm import Adapter

_Layers = dict[str, tuple[torch.Tensor, torch.Tensor]]


class LoraBatches:
    """So a new version serves at once, while older replies go on to their ends."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._hooked: set[str] = set()
        self._on_device: weakref.WeakKeyDictionary[Adapter, _Layers] = weakref.WeakKeyDictionary()
        self._spans: list[tuple[_Layers, int, int]] = []

    def prepare(self, adapter: Adapter) -> None:
        if adapter in self._on_device:
            return
        modules = dict(self._model.named_modules())
        layers = {}
        for name, (a, b) in adapter.layers.items():
            layer = modules.get(name)
            # The head sees only the positions that are sampled.
            if (
                not isinstance(layer, torch.nn.Linear)
                or layer is self._model.get_output_embeddings()
            ):
                raise TypeError(f"the adapter is for {name}, which is no inner linear layer here")
            if (b.shape[0], a.shape[1]) != layer.weight.shape:
                raise TypeError(f"the adapter's {name} has the shape of another model's")
            layers[name] = (a.to(layer.weight, copy=True).T, b.to(layer.weight, copy=True).T)
        if self._model.device.type == "cuda":  # The engine has a stream of its own.
            torch.cuda.current_stream().synchronize()
        self._on_device[adapter] = layers

    def begin_batch(self, sequences: Iterable[tuple[Adapter | None, int]]) -> None:
        """Takes each one's adapter and number of tokens, on the thread that runs the model."""
        self._spans, stop = [], 0
        for adapter, neighbours in itertools.groupby(sequences, lambda each: each[0]):
            start, stop = stop, stop + sum(tokens for _, tokens in neighbours)
            if adapter is not None:
                layers = self._on_device[adapter]
                self._spans.append((layers, start, stop))
                for name in layers.keys() - self._hooked:
                    hook = functools.partial(self._add, name)
                    self._model.get_submodule(name).register_forward_hook(hook)
                    self._hooked.add(name)

    def _add(self, name: str, _: object, inputs: tuple[torch.Tensor], output: torch.Tensor) -> None:
        for layers, start, stop in self._spans:
            if name in layers:
                a, b = layers[name]
                output[0, start:stop].addmm_(inputs[0][0, start:stop] @ a, b)
