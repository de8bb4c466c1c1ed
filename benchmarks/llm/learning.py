"""GRPO: against a plain script, beside a slow tool, and through a kill."""

import itertools
import time
from pathlib import Path
from typing import Any

import peft
import spillway
import torch
import transformers
from pipelines import lessons
from runs import Run, running


def _rate(times: list[float]) -> float:
    """From the second update, since the first may wait for the engine to load."""
    return (len(times) - 3) / (times[-1] - times[2])


def _written(model: Any, tokenizer: Any, tasks: list[Any], samples: int, **options: Any) -> Any:
    """Each prompt is read once, for all its samples. They are all of one length."""
    chats = [task["messages"] for task in tasks]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_tensors="pt")
    ids = prompts["input_ids"].to(model.device)
    with torch.no_grad():
        cache = model(ids[:, :-1], logits_to_keep=1).past_key_values
    cache.batch_repeat_interleave(samples)
    ids = ids.repeat_interleave(samples, 0)
    made = model.generate(
        input_ids=ids,
        attention_mask=torch.ones_like(ids),
        past_key_values=cache,
        max_new_tokens=6,
        pad_token_id=tokenizer.eos_token_id,
        return_dict_in_generate=True,
        output_logits=True,
        **options,
    )
    tokens = made.sequences[:, ids.shape[1] :]
    logprobs = torch.stack(made.logits, 1).float().log_softmax(-1).gather(2, tokens[..., None])
    for row, (own, chances) in enumerate(
        zip(tokens.tolist(), logprobs[..., 0].tolist(), strict=True)
    ):
        end = [*own, tokenizer.eos_token_id].index(tokenizer.eos_token_id) + 1
        yield tasks[row // samples] | {
            "prompt_ids": ids[row].tolist(),
            "tokens": own[:end],
            "logprobs": chances[:end],
            "text": tokenizer.decode(own, skip_special_tokens=True),
        }


def plain_rate(model: str, device: str, steps: int, seed: int) -> float:
    from learner import Policy

    torch.manual_seed(seed)
    policy, prompts = Policy(model, device), lessons.prompts(4 * steps, 8, seed)
    times = [time.monotonic()]
    while tasks := list(itertools.islice(prompts, 4)):
        drawn = {"do_sample": True, "temperature": 1.0, "top_k": 50}
        samples = list(_written(policy.model, policy.tokenizer, tasks, 8, **drawn))
        policy.update([lessons.score(samples[at : at + 8]) for at in range(0, 32, 8)])
        times.append(time.monotonic())
    return _rate(times)


def _held_out_reward(name: str, adapter: Path | None) -> float:
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    model = peft.PeftModel.from_pretrained(model, adapter) if adapter else model
    tasks = [lessons.question(*pair) for pair in lessons.HELD_OUT]
    said = _written(model, transformers.AutoTokenizer.from_pretrained(name), tasks, 1)
    return sum(lessons.reward(each["text"], each["answer"]) for each in said) / len(tasks)


def staged_rate(model: str, steps: int) -> tuple[float, Any]:
    """With the run's report."""
    with running("grpo", model, STEPS=steps) as run:
        report = run.report()
        return _rate(run.updates()), report


def on_policy(model: str, seed: str) -> dict[str, Any]:
    with running("grpo", model, SEED=seed) as run:
        run.report()
        own, reward = _rate(run.updates()), _held_out_reward(model, run.out / "adapter")
    plain = plain_rate(model, "cpu", 24, int(seed))
    return {"rate": own, "plain": plain, "before": _held_out_reward(model, None), "reward": reward}


def slow_tool(model: str) -> dict[str, Any]:
    """Two cores have only one split."""
    found = {}
    for job, policy in [("grpo-tool", "cascade"), ("grpo-split", "silo")]:
        with running(job, model, "--policy", policy, STEPS=14) as run:
            run.report()
            found[policy] = _rate(run.updates())
    return found


def killed(model: str) -> dict[str, Any]:
    steps = 12
    flags = ["--nodes=2", "--set=pipeline.checkpoint.every=2s"]
    with running("grpo", model, *flags, STEPS=steps) as first:
        first.wait_for(lambda: len(first.updates()) > steps // 2)
        first.process.kill()
        first.process.wait()
        time.sleep(2)  # Until its nodes have noticed.
        report = Run("grpo", model, first.out, *flags, "--resume", STEPS=steps).report()
        state = spillway.load_state(first.out, "learn")
    learn = report["stages"]["learn"]
    return {"steps": steps, "updates": state["updates"], "lag": learn["lag"]["max"]}
