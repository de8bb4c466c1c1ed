"""An agent that asks the model, then a tool, then the model again, and holds no core meanwhile."""

import argparse
import math
import re
from typing import Any

import spillway

QUESTIONS = ["What is 127 times 49?", "What is 356 plus 789?", "What is 83 times 61?"]
# A small model follows examples better than instructions.
SHOWN = [
    ("user", "What is 12 times 34?"),
    ("assistant", "CALC 12 * 34"),
    ("user", "RESULT 408"),
    ("assistant", "The answer is 408."),
    ("user", "What is 250 plus 17?"),
    ("assistant", "CALC 250 + 17"),
    ("user", "RESULT 267"),
    ("assistant", "The answer is 267."),
]


def calculator(task: spillway.Task) -> dict[str, int]:
    if not (found := re.match(r"CALC (\d{1,9}) ([*+]) (\d{1,9})", task["call"])):
        raise ValueError("write it like CALC 2 + 3")
    numbers = [int(found[1]), int(found[3])]
    return {"result": math.prod(numbers) if found[2] == "*" else sum(numbers)}


async def agent(task: spillway.Task, ctx: spillway.Context) -> dict[str, Any]:
    turns = [("user", task["value"])]
    for _ in range(4):
        messages = [{"role": role, "content": text} for role, text in SHOWN + turns]
        [said] = await ctx.ask_all("model", {"messages": messages})
        turns.append(("assistant", said["text"]))
        if not said["text"].startswith("CALC"):
            break
        try:
            [answer] = await ctx.ask_all("calculator", {"call": said["text"]})
            turns.append(("user", f"RESULT {answer['result']}"))
        except ValueError as mistake:
            turns.append(("user", f"ERROR {mistake}"))
    return {"turns": turns}


flags = argparse.ArgumentParser(description=__doc__)
flags.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="name or folder")
sampling = {"temperature": 0, "max_tokens": 16, "stop": "\n"}

p = spillway.Pipeline("agent")
p.add("model", "generate", with_={"model": flags.parse_args().model, "sampling": sampling})
p.add("calculator", calculator)
p.add("questions", QUESTIONS)
p.add("agent", agent, from_="questions", asks=["model", "calculator"], concurrency=16)
for result in p.results(ordered=True):
    print(*(f"{role:>9}: {text}" for role, text in result["turns"]), sep="\n", end="\n\n")
