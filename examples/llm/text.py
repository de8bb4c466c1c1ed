"""The text to learn from, with a part held out, and the stage that deals it out in batches."""

import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import spillway
import torch
from model import load_tokenizer

ROWS, TOKENS = 4, 64
_SUFFIXES = (".txt", ".md", ".rst")


class Paragraph(NamedTuple):
    topic: str
    words: str


def prompt_for(topic: str) -> str:
    return f"Question: Tell me about {topic}.\nAnswer:"


def read_paragraphs(folder: Path | None) -> tuple[list[Paragraph], list[Paragraph]]:
    """Those to learn from, and the tenth that is held out. One that is repeated counts once."""
    topics: dict[str, str] = {}
    for topic, document in _documents(folder):
        for paragraph in re.split(r"\n\s*\n", document):
            if len(words := paragraph.split()) >= 8:
                topics.setdefault(" ".join(words), topic)
    paragraphs = [Paragraph(topic, words) for words, topic in topics.items()]
    if len(paragraphs) < 10:
        raise spillway.PipelineError(
            f"{folder}: its files named {', '.join(_SUFFIXES)} have {len(paragraphs)} different "
            "paragraphs of eight words or more, between empty lines, and ten are needed"
        )
    held_out = paragraphs[9::10]
    del paragraphs[9::10]
    return paragraphs, held_out


def _documents(folder: Path | None) -> Iterator[tuple[str, str]]:
    if folder is None:
        from pydoc_data.topics import topics

        # Shortest first, so that a paragraph goes to its own section and not to its chapter.
        for document in sorted(topics.values(), key=len):
            title, _, body = document.partition("\n")
            yield title[0].lower() + title[1:], body
        return
    if not folder.is_dir():
        raise spillway.PipelineError(f"{folder} is not a folder")
    for path in sorted(folder.rglob("*")):
        if path.suffix.lower() in _SUFFIXES and path.is_file() and not path.name.startswith("."):
            try:
                yield path.stem, path.read_text("utf-8-sig")
            except UnicodeDecodeError as error:
                raise spillway.PipelineError(
                    f"{path}: byte {error.start} is not UTF-8, so save the file as that"
                ) from None


class Tokens:
    """Paragraphs as one sequence, from which batches are cut. `asked` puts prompts before them."""

    def __init__(self, model: str, paragraphs: list[Paragraph], *, asked: bool = False) -> None:
        texts = [
            f"{prompt_for(topic)} {words.partition('. ')[0].rstrip('.:')}.\n"
            if asked
            else words + "\n"
            for topic, words in paragraphs
        ]
        encoded = load_tokenizer(model)(texts, add_special_tokens=False, verbose=False)
        self._ids = torch.tensor(list(itertools.chain.from_iterable(encoded["input_ids"])))

    def batch(self, seed: int, rows: int = ROWS) -> torch.Tensor:
        windows = self._ids.unfold(0, min(TOKENS, len(self._ids)), 1)
        draw = torch.Generator().manual_seed(seed)
        return windows[torch.randint(len(windows), [rows], generator=draw)]


@spillway.traits(saves="step_number")
class Batches:
    def __init__(self, model: str, steps: int, text: Path | None = None) -> None:
        self.tokens = Tokens(model, read_paragraphs(text)[0])
        self.steps = steps
        self.step_number = 0

    def produce(self) -> Iterator[dict[str, Any]]:
        while self.step_number < self.steps:
            self.step_number += 1
            yield {"ids": self.tokens.batch(self.step_number), "steps": self.steps}
