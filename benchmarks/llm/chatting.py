"""An engine that serves: its speed, its latency beside training, and three times its load."""

import itertools
import os
import random
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy
import torch
import transformers
from runs import Reply, Run, running

_TOPICS = "rivers owls bread trains comets chess glass winter".split()


def _question(number: int) -> str:
    return f"{number}. Tell me a long story about {_TOPICS[number % len(_TOPICS)]}."


def tokens(model: str) -> dict[str, Any]:
    length, rounds = 64, 3
    os.environ["TRANSFORMERS_SDPA_FORCE_GQA"] = "1"  # As `generate` sets it.
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(model)
    plain: Any = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    manager = plain.init_continuous_batching(
        transformers.GenerationConfig(do_sample=False, eos_token_id=-1),
        transformers.ContinuousBatchingConfig(16, num_blocks=512, max_batch_tokens=256),
    )

    def by_manager(questions: list[str]) -> list[str]:
        chats = [[{"role": "user", "content": each}] for each in questions]
        prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
        names = [manager.add_request(each, max_new_tokens=length) for each in prompts]
        made = {each.request_id: each for each in (manager.get_result() for _ in names)}
        return [
            tokenizer.decode(made[name].generated_tokens, skip_special_tokens=True)
            for name in names
        ]

    def by_spillway(questions: list[str]) -> list[str]:
        return [each.text for each in callers.map(run.chat, questions, itertools.repeat(length))]

    found: dict[str, Any] = {"texts that differ": 0}
    numbers = itertools.count()
    manager.start()
    with running("serve", model, "--set=stages.engine.deadline=1h") as run:
        with ThreadPoolExecutor(8) as callers:
            for count in (1, 8):
                rates: dict[Any, list[float]] = {by_manager: [], by_spillway: []}
                for _ in range(rounds + 1):
                    questions = [_question(next(numbers)) for _ in range(count)]
                    texts = []
                    for side, own in rates.items():
                        began = time.monotonic()
                        texts.append(side(questions))
                        own.append(count * length / (time.monotonic() - began))
                    found["texts that differ"] += sum(map(str.__ne__, *texts))
                found[str(count)] = [statistics.median(each[1:]) for each in rates.values()]
    manager.stop()
    return found


def _evenly(run: Run, count: int, gap: float) -> list[Reply]:
    began, replies = time.monotonic(), []
    for number in range(count):
        replies.append(run.chat(_question(number), 16))
        if not replies[-1].is_whole:
            raise RuntimeError(f"a chat has failed, with status {replies[-1].status}")
        time.sleep(max(began + (number + 1) * gap - time.monotonic(), 0))
    return replies


def _p99s(replies: list[Reply]) -> list[float]:
    firsts = [each.token_times[0] - each.sent for each in replies]
    gaps = numpy.concatenate([numpy.diff(each.token_times) for each in replies])
    return [1000 * float(numpy.quantile(each, 0.99)) for each in (firsts, gaps)]


def beside_training(model: str, requests: int = 16) -> dict[str, Any]:
    """Requests fill 40% of the time."""

    def rate_since(began: float) -> float:
        return sum(each > began for each in run.updates()) / (time.monotonic() - began)

    with running("serve-and-train", model) as run:
        warm = _evenly(run, 3, 0)[-1]
        gap = 2.5 * (warm.token_times[-1] - warm.sent)
        alone = _evenly(run, requests, gap)
        (run.out / "train").touch()
        run.wait_for(lambda: len(run.updates()) > 3)
        began = time.monotonic()
        time.sleep(gap * requests / 3)
        training = rate_since(began)
        began = time.monotonic()
        together = _evenly(run, requests, gap)
        shared = rate_since(began)
        run.process.terminate()
        report = run.report()
    left = 1 - statistics.fmean(each.token_times[-1] - each.sent for each in alone) / gap
    return {
        "alone": _p99s(alone),
        "together": _p99s(together),
        "training": shared / (training * left),
        "report": report,
    }


def overload(model: str) -> dict[str, Any]:
    seconds, length = 60, 16
    with running("serve", model) as run, ThreadPoolExecutor(512) as callers:

        def ask(number: int) -> Reply:
            return run.chat(_question(number), length)

        def ask_until(end: float) -> int:
            return sum(
                ask(n).is_whole
                for n in itertools.takewhile(lambda _: time.monotonic() < end, numbers)
            )

        numbers, began = itertools.count(), time.monotonic()
        capacity = sum(callers.map(ask_until, [began + 20] * 8)) / (time.monotonic() - began)
        began, memory, calls = time.monotonic(), {}, []
        while (elapsed := time.monotonic() - began) < seconds:
            calls.append(callers.submit(ask, next(numbers)))
            time.sleep(random.expovariate(3 * capacity))
            if (third := int(3 * elapsed / seconds)) not in memory:
                memory[third] = run.mebibytes()
        at_end = run.mebibytes()
        replies = [each.result() for each in calls]
    answered = [each for each in replies if each.is_whole]
    return {
        "load": len(replies) / seconds / capacity,
        "answered": len(answered) / seconds / capacity,
        "neither": sum(not each.is_whole and each.status not in (429, 503) for each in replies),
        "p99s": _p99s(answered),
        "mebibytes": [memory[1], at_end],
    }
