"""Writes answers.html: the held-out losses, and the answers of each version of the weights."""

import json
from html import escape
from typing import Any

import spillway

_CURVES = {"train": "Held-out text", "fine-tune": "Held-out questions and answers"}
_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; margin: 2em auto; max-width: 72em; padding: 0 1em }
figure { display: inline-block; margin: 0 2em 1em 0 }
svg { font-size: 12px } polyline { fill: none; stroke: #1f6fb2; stroke-width: 2 }
table { border-collapse: collapse; width: 100% }
td, th { border-top: 1px solid #ccc; padding: .5em; text-align: left; vertical-align: top }
"""


@spillway.traits(writes_files=True, saves=["losses", "answers"])
class Render:
    def __init__(self) -> None:
        self.losses: dict[str, dict[int, float]] = {stage: {} for stage in _CURVES}
        self.answers: list[dict[str, Any]] = []

    def step(self, task: spillway.Task, ctx: spillway.Context) -> None:
        if task.sender in _CURVES:
            self.losses[task.sender][task["step"]] = task["loss"]
        else:
            self.answers.append({name: task[name] for name in ("step", "topic", "answer")})
        self.finish(ctx)

    def finish(self, ctx: spillway.Context) -> None:
        figures = "".join(_curve(title, self.losses[stage]) for stage, title in _CURVES.items())
        page = (
            f"<!doctype html><meta charset=utf-8><title>Answers</title><style>{_STYLE}</style>"
            f"<h1>Answers while the model learns</h1>{figures}{_table(self.answers)}"
        )
        ctx.output_path("answers.html").write_text(page, "utf-8", "replace")
        results = {"held_out_loss": self.losses, "answers": self.answers}
        ctx.output_path("answers.json").write_text(json.dumps(results))


def _curve(title: str, losses: dict[int, float]) -> str:
    if not losses:
        return ""
    low, high = min(losses.values()), max(losses.values())
    points, labels = "", ""
    for step, loss in sorted(losses.items()):
        x = 25 + 400 * step / (max(losses) or 1)
        y = 25 + 130 * (high - loss) / (high - low or 1)
        points += f"{x:.0f},{y:.0f} "
        labels += (
            f'<circle cx="{x:.0f}" cy="{y:.0f}" r="3"/>'
            f'<text x="{x + 8:.0f}" y="{y - 8:.0f}">{loss:.2f}</text>'
            f'<text x="{x:.0f}" y="185">{step}</text>'
        )
    return (
        f"<figure><figcaption>{title}: loss by training step</figcaption>"
        '<svg width="460" height="190" text-anchor="middle">'
        f'<path d="M25 170H425" stroke="#999"/><polyline points="{points}"/>{labels}</svg></figure>'
    )


def _table(answers: list[dict[str, Any]]) -> str:
    topics = list(dict.fromkeys(each["topic"] for each in answers))
    by_version: dict[int, dict[str, str]] = {}
    for each in answers:
        by_version.setdefault(each["step"], {})[each["topic"]] = each["answer"]
    head = "".join(f"<th>Tell me about {escape(topic)}." for topic in topics)
    rows = "".join(
        f"<tr><th>{step}" + "".join(f"<td>{escape(said.get(topic, ''))}" for topic in topics)
        for step, said in sorted(by_version.items())
    )
    return f"<table><tr><th>Weights of step{head}{rows}</table>"
