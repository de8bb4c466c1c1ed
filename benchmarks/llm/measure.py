"""Prints one measurement of SmolLM2 as JSON: NAME [SEED]."""

import json
import sys
from collections.abc import Callable

import chatting
import learning

MEASUREMENTS: dict[str, Callable[..., object]] = {
    "tokens": chatting.tokens,
    "chat": chatting.beside_training,
    "overload": chatting.overload,
    "grpo": learning.on_policy,
    "tool": learning.slow_tool,
    "killed": learning.killed,
}

if __name__ == "__main__":
    name, *more = sys.argv[1:]
    print(json.dumps(MEASUREMENTS[name]("HuggingFaceTB/SmolLM2-135M-Instruct", *more)))
