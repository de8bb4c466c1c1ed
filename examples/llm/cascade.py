"""Fine-tunes a language model and then trains it by GRPO. With --listen, it chats meanwhile."""

import argparse

import lessons
import spillway
from exams import exam_times, examine
from learner import Learner
from page import Page

BATCH = 4

flags = argparse.ArgumentParser(
    description=__doc__, epilog="Other flags are those of `spillway run`.", allow_abbrev=False
)
flags.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="name or folder")
flags.add_argument("--tune", type=int, default=4, help="updates on examples (default: 4)")
flags.add_argument("--steps", type=int, default=24, help="updates by GRPO (default: 24)")
flags.add_argument("--max-lag", type=int, default=0, help="how stale a sample may be (default: 0)")
flags.add_argument("--seed", type=int, default=1)
chosen, other_flags = flags.parse_known_args()
serves = any(flag.startswith("--listen") for flag in other_flags)
model, end = {"model": chosen.model}, {"last_update": chosen.tune + chosen.steps}

p = spillway.Pipeline("llm", seed=chosen.seed)
p.add("examples", lessons.examples, with_={"count": BATCH * chosen.tune})
drawn = {"count": BATCH * chosen.steps, "samples": 8, "seed": chosen.seed}
p.add("prompts", lessons.prompts, with_=drawn)
if serves:
    p.add("chat", "openai", with_={"model": "smol"})
    p.add("replies", "reply", from_="engine")
p.add(
    "engine",
    "generate",
    from_=["prompts", "chat"] if serves else "prompts",
    follows="learn",
    max_lag=chosen.max_lag,
    share=0.8,
    with_=model,
)
p.add("score", lessons.score, from_="engine", gather="prompts")
p.add("learn", Learner, from_=["examples", "score"], batch=BATCH, with_=model | end)

p.add("exams", exam_times, follows="learn", with_=end | {"every": 7})
p.add("examine", examine, from_="exams", asks="engine")
p.add("page", Page, from_=["learn.progress", "examine"], batch=64, with_=end)
p.main(other_flags)
