"""The text of one choice, as its tokens come."""

from collections.abc import Sequence
from typing import Any

from spillway.llm import Token

# How a token is spelled may depend on those before it.
_TOKENS_OF_CONTEXT = 5


class GeneratedText:
    def __init__(self, tokenizer: Any, before: Sequence[int], stops: Sequence[str]) -> None:
        self.tokens: list[Token] = []
        self.finish_reason: str | None = None
        self._tokenizer = tokenizer
        self._stops = stops
        self._decoded = list(before[-_TOKENS_OF_CONTEXT:])
        self._undecoded: list[int] = []
        # It may be the start of a stop sequence.
        self._held = ""

    def add(self, token: Token) -> str:
        """Gives the text that is now certain."""
        self.tokens.append(token)
        self.finish_reason = token.finish_reason
        if token.finish_reason != "stop":
            self._undecoded.append(token.id)
        text = self._held + self._decode()
        if found := [at for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.finish_reason = "stop"
            return text[: min(found)]
        end = len(text) if self.finish_reason else self._start_of_possible_stop(text)
        self._held = text[end:]
        return text[:end]

    def _decode(self) -> str:
        known, whole = (
            str(self._tokenizer.decode(ids, skip_special_tokens=True))
            for ids in (self._decoded, self._decoded + self._undecoded)
        )
        # A character may take several tokens.
        is_partial = whole.endswith("\ufffd") and len(self._undecoded) < 8
        if (is_partial and not self.finish_reason) or not self._undecoded:
            return ""
        self._decoded, self._undecoded = self._undecoded, []
        return whole[len(known) :]

    def _start_of_possible_stop(self, text: str) -> int:
        longest = max(map(len, self._stops), default=0)
        return next(
            (
                at
                for at in range(max(len(text) - longest + 1, 0), len(text))
                if any(stop.startswith(text[at:]) for stop in self._stops)
            ),
            len(text),
        )
