"""Prints one measurement of SmolLM2 as JSON: NAME."""

import json
import sys

import chatting
import learning

MEASUREMENTS = {
    "tokens": chatting.tokens,
    "chat": chatting.beside_training,
    "overload": chatting.overload,
    "grpo": learning.on_policy,
    "tool": learning.slow_tool,
    "killed": learning.killed,
}

if __name__ == "__main__":
    print(json.dumps(MEASUREMENTS[sys.argv[1]]("HuggingFaceTB/SmolLM2-135M-Instruct")))  # type: ignore[operator]
