"""Asks about the text for as long as the model learns, and answers with the newest weights."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import spillway
import torch
from int8 import quantize
from model import load_model, load_tokenizer
from text import prompt_for, read_paragraphs

SECONDS_BETWEEN_ROUNDS = 5
ANSWER_TOKENS = 24


@spillway.traits(live=True)
class Requests:
    def __init__(self, text: Path | None = None, topics: list[str] | None = None) -> None:
        longest = Counter(each.topic for each in read_paragraphs(text)[0]).most_common(3)
        self.topics = topics or [topic for topic, _ in longest]

    def produce(self, ctx: spillway.Context) -> Iterator[spillway.WaitUntil]:
        while True:
            progress = ctx.latest()
            for topic in self.topics:
                ctx.emit({"topic": topic})
            if progress["step"] == progress["steps"]:
                return
            yield spillway.WaitUntil(ctx.elapsed + SECONDS_BETWEEN_ROUNDS)


@spillway.traits(devices=["gpu", "cpu"])
class Infer:
    def __init__(self, ctx: spillway.Context, model: str, int8: bool = False) -> None:
        self.tokenizer = load_tokenizer(model)
        self.model, self.blocks = load_model(model, ctx.device)
        self.version = 0
        if int8:
            quantize(self.model.base_model)  # The output layer shares the embedding's weights.

    def step(self, tasks: list[spillway.Task], ctx: spillway.Context) -> list[dict[str, Any]]:
        latest = ctx.latest()  # It stays the same throughout a step.
        if self.version != ctx.version():
            self.blocks.load_state_dict(latest["weights"])
            self.version = ctx.version()
        prompts = [prompt_for(task["topic"]) for task in tasks]
        inputs = self.tokenizer(prompts, padding=True, return_tensors="pt").to(self.model.device)
        with torch.no_grad():
            outputs = self.model.generate(
                **inputs,
                max_new_tokens=ANSWER_TOKENS,
                do_sample=False,
                no_repeat_ngram_size=3,
                pad_token_id=self.tokenizer.pad_token_id,
            )
        new_tokens = outputs[:, inputs["input_ids"].shape[1] :]
        return [
            {"answer": text.strip().partition("\n")[0], "step": latest["step"]}
            for text in self.tokenizer.batch_decode(new_tokens, skip_special_tokens=True)
        ]
