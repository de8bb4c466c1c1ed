"""Puts held-out questions to the engine, as new versions come."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from typing import Any

import spillway
from lessons import HELD_OUT, question, reward


@spillway.traits(live=True, only_waits=True)
def exam_times(ctx: spillway.Context, every: int, last_update: int) -> Iterator[object]:
    due = 0
    while True:
        if (update := ctx.latest()["update"]) >= due:
            yield {"update": update}
            due = min(update + every, last_update)
        if update == last_update:
            return
        yield spillway.NextVersion()


async def examine(task: spillway.Task, ctx: spillway.Context) -> AsyncIterator[dict[str, Any]]:
    asked = [question(*pair) | {"temperature": 0, "max_tokens": 6} for pair in HELD_OUT]
    answers = await asyncio.gather(*(ctx.ask_all("engine", each) for each in asked))
    for [answer] in answers:
        yield {
            "version": answer["version"],
            "question": answer["messages"][0]["content"],
            "text": answer["text"],
            "reward": reward(answer["text"], answer["answer"]),
        }
