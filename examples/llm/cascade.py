"""Trains a language model on your text, and answers prompts with it while it learns."""

import argparse
from pathlib import Path

import spillway
from infer import Infer, Requests
from render import Render
from text import Batches
from train import Train
from tune import FineTune

flags = argparse.ArgumentParser(
    description=__doc__, epilog="Other flags are those of `spillway run`.", allow_abbrev=False
)
flags.add_argument("--model", default="distilbert/distilgpt2", help="Hugging Face name, or folder")
flags.add_argument("--text", type=Path, help="a folder of text (default: Python's reference)")
flags.add_argument("--steps", type=int, default=60, help="of training (default: 60)")
flags.add_argument("--about", action="append", metavar="TOPIC", help="what to ask about")
flags.add_argument("--int8", action="store_true", help="answer with int8 weights")
chosen, other_flags = flags.parse_known_args()

model = {"model": chosen.model}
text = {"text": chosen.text} if chosen.text else {}
topics = {"topics": chosen.about} if chosen.about else {}

pipeline = spillway.Pipeline("llm")
pipeline.add("text", Batches, with_={**model, **text, "steps": chosen.steps})
pipeline.add("train", Train, from_="text", share=0.4, queue=2, with_=model | text)
pipeline.add("fine-tune", FineTune, from_="train", share=0.2, queue=1, with_=model | text)
pipeline.add("requests", Requests, follows="fine-tune.progress", with_=text | topics)
pipeline.add(
    "infer",
    Infer,
    from_="requests",
    follows="fine-tune",
    share=0.35,
    instances=1,
    batch=8,
    deadline="8s",
    with_={**model, "int8": chosen.int8},
)
pipeline.add("render", Render, from_=["infer", "train.loss", "fine-tune.progress"])
pipeline.main(other_flags)
