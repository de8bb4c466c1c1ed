"""Writes progress.html and progress.json: the rewards, and the answers of each version."""

import json
import statistics
from html import escape
from typing import Any

import spillway

_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; margin: 2em auto; max-width: 60em; padding: 0 1em }
table { border-collapse: collapse; width: 100% } .right { background: #dff0d8 }
td, th { border-top: 1px solid #ccc; padding: .3em .5em; text-align: left }
"""


@spillway.traits(writes_files=True, saves=["sampled", "answers"])
class Page:
    def __init__(self, last_update: int) -> None:
        self.last_update = last_update
        self.sampled: dict[int, float] = {}
        self.answers: dict[int, dict[str, tuple[str, float, int]]] = {}

    def step(self, tasks: list[spillway.Task], ctx: spillway.Context) -> None:
        for task in tasks:
            if task.sender == "learn":
                self.sampled[task["update"]] = task["reward"]
            else:
                said = task["text"], task["reward"], task["version"]
                self.answers.setdefault(task["update"], {})[task["question"]] = said
        held_out = {
            update: statistics.fmean(reward for _, reward, _ in said.values())
            for update, said in self.answers.items()
        }
        chart = _chart(self.sampled, held_out, self.last_update)
        ctx.output_path("progress.html").write_text(
            f"<!doctype html><meta charset=utf-8><title>Progress</title><style>{_STYLE}</style>"
            f"<h1>Reward by update</h1>{chart}<h2>Answers by version</h2>{_table(self.answers)}",
            "utf-8",
        )
        found = {"sampled": self.sampled, "held_out": held_out, "answers": self.answers}
        ctx.output_path("progress.json").write_text(json.dumps(found))


def _chart(sampled: dict[int, float], held_out: dict[int, float], last: int) -> str:
    def x(update: int) -> int:
        return 40 + 660 * update // last

    marks = "".join(
        f'<path d="M40 {y}H700" stroke="#ddd"/><text x="10" y="{y + 4}">{reward}</text>'
        for reward, y in [(0, 210), (0.5, 110), (1, 10)]
    )
    marks += "".join(f'<text x="{x(each) - 5}" y="230">{each}</text>' for each in held_out)
    curves = [("GRPO's samples", "#d98a2b", sampled), ("held out, greedy", "#1f6fb2", held_out)]
    for row, (name, colour, rewards) in enumerate(curves):
        points = " ".join(f"{x(at)},{210 - 200 * each:.0f}" for at, each in sorted(rewards.items()))
        marks += f'<polyline fill="none" stroke-width="2" stroke="{colour}" points="{points}"/>'
        marks += f'<text x="715" y="{20 + 18 * row}" fill="{colour}">{name}</text>'
    return f'<svg viewBox="0 0 840 240" font-size="12">{marks}</svg>'


def _table(answers: dict[int, dict[str, Any]]) -> str:
    shown = list(next(iter(answers.values()), {}))[:4]
    rows = "<tr><th>Asked after update<th>Version" + "".join(
        f"<th>{escape(each)}" for each in shown
    )
    for update, said in sorted(answers.items()):
        rows += f"<tr><td>{update}<td>{max(version for *_, version in said.values())}"
        for text, reward, _ in (said.get(each, ("", 0, 0)) for each in shown):
            rows += f"<td{' class=right' if reward else ''}>{escape(text)}"
    return f"<table>{rows}</table>"
