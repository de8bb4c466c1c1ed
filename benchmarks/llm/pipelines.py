"""The programs that are measured: JOB MODEL [FLAGS of `spillway run`]. They note when they update."""

import asyncio
import itertools
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import spillway

sys.path.append(str(Path(__file__).parents[2] / "examples/llm"))
import lessons  # noqa: E402
from learner import Learner  # noqa: E402

STEPS, SEED = int(os.environ.get("STEPS", 24)), int(os.environ.get("SEED", 1))
TOOL_SECONDS = 4


class TimedLearner(Learner):
    def publish(self, ctx: spillway.Context) -> None:
        super().publish(ctx)
        with ctx.output_path("updates").open("a") as times:
            print(time.monotonic(), file=times)


def examples_on_demand(ctx: spillway.Context) -> Iterator[object]:
    for example in itertools.cycle(lessons.examples(100)):
        while not ctx.output_path("train").exists():
            yield spillway.WaitUntil(ctx.elapsed + 0.1)
        yield example


async def slow_tool(task: spillway.Task) -> spillway.Task:
    await asyncio.sleep(TOOL_SECONDS)
    return task


def add_chat(p: spillway.Pipeline, model: str, **keys: Any) -> None:
    p.add("chat", "openai", with_={"model": "m"})
    p.add("engine", "generate", from_="chat", with_={"model": model}, **keys)
    p.add("replies", "reply", from_="engine")


def add_grpo(p: spillway.Pipeline, model: str, has_tool: bool, **keys: Any) -> None:
    p.add("prompts", lessons.prompts, with_={"count": 4 * STEPS, "samples": 8, "seed": SEED})
    loop: dict[str, Any] = {"follows": "learn", "max_lag": int(has_tool), "share": 0.9} | keys
    p.add("engine", "generate", from_="prompts", with_={"model": model}, **loop)
    scored = p.add("score", lessons.score, from_="engine", gather="prompts")
    if has_tool:
        scored = p.add("tool", slow_tool, from_=scored, concurrency=8)
    options = {"model": model, "last_update": STEPS}
    p.add("learn", TimedLearner, from_=scored, batch=4, with_=options, **keys)


def main(job: str, model: str, *flags: str) -> None:
    p = spillway.Pipeline(job, seed=SEED)
    if job == "serve":
        add_chat(p, model, deadline={"first": "3s", "between": "300ms"})
    elif job == "serve-and-train":
        add_chat(p, model, follows="learn", share=0.95)
        p.add("examples", examples_on_demand)
        options = {"model": model, "last_update": 0}
        p.add("learn", TimedLearner, from_="examples", queue=1, width="all", with_=options)
    else:
        split = {"share": 0.49, "width": 1} if job == "grpo-split" else {}
        add_grpo(p, model, job != "grpo", **split)
    p.main(flags)


if __name__ == "__main__":
    main(*sys.argv[1:])
