"""Reads a task's prompt and sampling options. A mistake is a ValueError, so its caller gets a 400."""

import numbers
from collections.abc import Mapping
from typing import Any

from spillway.llm import Sampling

_MOST_STOPS = 64
_LONGEST_STOP = 1000
# No tokenizer packs more into a token, so a longer prompt is refused without being read.
_CHARACTERS_PER_TOKEN = 256
_RANGES: dict[str, tuple[type, float, float]] = {
    "max_tokens": (int, 1, 2**31),
    "seed": (int, -(2**63), 2**64),
    "n": (int, 1, 128),
    "temperature": (float, 0, 2),
    "top_p": (float, 0, 1),
    "top_k": (int, -1, 2**31),
    "min_p": (float, 0, 1),
    "presence_penalty": (float, -2, 2),
    "frequency_penalty": (float, -2, 2),
    "top_logprobs": (int, 0, 20),
}
_NAMES = (*_RANGES, "stop", "logit_bias", "ignore_eos")


def _checked(name: str, value: Any) -> Any:
    if name == "stop":
        stops = [value] if isinstance(value, str) else value
        if (
            not isinstance(stops, list | tuple)
            or len(stops) > _MOST_STOPS
            or not all(isinstance(each, str) and 0 < len(each) <= _LONGEST_STOP for each in stops)
        ):
            raise ValueError(
                f'"stop" must be up to {_MOST_STOPS} texts of 1 to {_LONGEST_STOP} characters'
            )
        return list(stops)
    if name == "logit_bias":
        if not isinstance(value, Mapping) or not all(str(key).isdecimal() for key in value):
            raise ValueError('"logit_bias" must give a number for each token, like {"50": -100}')
        return {int(key): _number(name, each, float, -100, 100) for key, each in value.items()}
    if name == "ignore_eos":
        if not isinstance(value, bool):
            raise ValueError(f'"ignore_eos" must be true or false, but is {value!r:.40}')
        return value
    return _number(name, value, *_RANGES[name])


def _number(name: str, value: Any, kind: type, least: float, most: float) -> Any:
    fits = isinstance(value, numbers.Integral if kind is int else numbers.Real)
    if not fits or isinstance(value, bool) or not least <= value <= most:
        raise ValueError(
            f'"{name}" must be a {"whole " * (kind is int)}number from {least} to {most}, but is '
            f"{value!r:.40}"
        )
    return kind(value)


def read_defaults(sampling: object) -> dict[str, Any]:
    known = [name for name in _NAMES if name not in ("seed", "top_logprobs")]
    if not isinstance(sampling, dict) or sampling.keys() - set(known):
        raise ValueError(f"it must be a table with some of {', '.join(known)}")
    return {name: _checked(name, value) for name, value in sampling.items()}


def read_prompt(task: Mapping[str, Any], tokenizer: Any, context: int) -> list[int]:
    if (messages := task.get("messages")) is not None:
        text = _chat_text(messages, tokenizer)
    elif (text := task.get("prompt", task.get("value"))) is None:
        present = [name for name, value in task.items() if value is not None]
        raise ValueError(f'the task has no "messages" or "prompt", only {present}')
    if not isinstance(text, str):
        tokens = text.tolist() if hasattr(text, "tolist") else text
        if not isinstance(tokens, list) or not all(type(each) is int for each in tokens):
            raise ValueError(
                '"prompt" must be text or a list of tokens. A chat goes in "messages".'
            )
        _expect_known(tokens, tokenizer, "prompt")
    elif len(text) > context * _CHARACTERS_PER_TOKEN:
        raise ValueError(
            f"the prompt has {len(text)} characters, and the model's context holds {context} tokens"
        )
    else:
        tokens = tokenizer.encode(text, add_special_tokens=messages is None)
    if not tokens:
        raise ValueError("the prompt is empty")
    if len(tokens) >= context:
        raise ValueError(
            f"the prompt has {len(tokens)} tokens, and the model's context holds {context}"
        )
    return tokens


def _chat_text(messages: Any, tokenizer: Any) -> str:
    if not isinstance(messages, list | tuple) or not all(
        isinstance(each, Mapping) and "role" in each for each in messages
    ):
        raise ValueError('"messages" must be a list like [{"role": "user", "content": "Hello"}]')
    try:
        return str(
            tokenizer.apply_chat_template(
                list(messages), add_generation_prompt=True, tokenize=False
            )
        )
    except Exception as error:  # A template raises what it likes at roles that it does not take.
        raise ValueError(f"the model's chat template refuses these messages: {error}") from None


def _expect_known(tokens: Any, tokenizer: Any, name: str) -> None:
    count = len(tokenizer) if tokens else 0
    if (unknown := next((each for each in tokens if not 0 <= each < count), None)) is not None:
        raise ValueError(f'"{name}" has the token {unknown}, and the model has {count} tokens')


def read_sampling(
    task: Mapping[str, Any], defaults: Mapping[str, Any], tokenizer: Any, prompt: int, context: int
) -> tuple[Sampling, list[str]]:
    """With the stop sequences. `prompt` and `context` are numbers of tokens."""
    own = {name: _checked(name, task[name]) for name in _NAMES if task.get(name) is not None}
    if prompt + own.get("max_tokens", 1) > context:
        raise ValueError(
            f"the prompt has {prompt} tokens and max_tokens is {own['max_tokens']}, but the "
            f"model's context holds {context}"
        )
    options = {**defaults, **own}
    options["max_tokens"] = min(options.get("max_tokens", context), context - prompt)
    options["top_k"] = max(options.get("top_k", 0), 0)
    _expect_known(options.get("logit_bias", ()), tokenizer, "logit_bias")
    stops = options.pop("stop", [])
    return Sampling(**options), stops
