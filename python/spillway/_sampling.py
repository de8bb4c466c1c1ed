"""Draws the next token of many sequences at once, each by its own options and random numbers."""

import collections
import random
from collections.abc import Sequence

import torch

from spillway.llm import Sampling

# Below it, dividing by the temperature overflows.
_GREEDY_BELOW = 1e-4


class Sampler:
    """For one sequence. Its draws do not depend on what else is in the batch."""

    def __init__(self, sampling: Sampling, choice: int) -> None:
        self.sampling = sampling
        self.counts: collections.Counter[int] = collections.Counter()
        self.random = random.Random(f"{sampling.seed}/{choice}")

    def bias(self, logits: torch.Tensor) -> None:
        own = self.sampling
        changes = collections.defaultdict(float, own.logit_bias)
        if own.presence_penalty or own.frequency_penalty:
            for token, count in self.counts.items():
                changes[token] -= own.presence_penalty + own.frequency_penalty * count
        if changes:
            logits[list(changes)] += logits.new_tensor(list(changes.values()))


def draw(logits: torch.Tensor, samplers: Sequence[Sampler]) -> torch.Tensor:
    """A token for each row of `logits`, which it changes."""
    alike = collections.defaultdict(list)
    for row, sampler in enumerate(samplers):
        sampler.bias(logits[row])
        own = sampler.sampling
        alike[own.temperature, own.top_k, own.top_p, own.min_p].append(row)
    tokens = logits.new_empty(len(samplers), dtype=torch.long)
    for rows in alike.values():
        own_logits = logits if len(alike) == 1 else logits[rows]
        tokens[rows] = _draw_alike(own_logits, [samplers[row] for row in rows])
    return tokens


def _draw_alike(logits: torch.Tensor, samplers: Sequence[Sampler]) -> torch.Tensor:
    own = samplers[0].sampling
    if own.temperature < _GREEDY_BELOW:
        return logits.argmax(-1)
    order = None
    if own.top_k or own.top_p < 1:
        logits, order = logits.topk(min(own.top_k or logits.shape[1], logits.shape[1]))
    chances = (logits / own.temperature).softmax(-1)
    if own.top_p < 1:
        is_beyond = chances.cumsum(-1) - chances >= own.top_p
        is_beyond[:, 0] = False
        chances[is_beyond] = 0
    if own.min_p:
        chances[chances < own.min_p * chances.amax(-1, keepdim=True)] = 0
    sums = chances.cumsum(-1, dtype=torch.float64)
    marks = sums.new_tensor([[each.random.random()] for each in samplers]) * sums[:, -1:]
    drawn = torch.searchsorted(sums, marks, right=True).clamp_(max=sums.shape[1] - 1)
    return (drawn if order is None else order.gather(1, drawn))[:, 0]
