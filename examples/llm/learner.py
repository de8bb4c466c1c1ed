"""Trains a LoRA adapter, on examples and on scored samples, and publishes each version."""

import statistics
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import peft
import spillway
import torch
import transformers
from torch.nn.utils.rnn import pad_sequence


class Policy:
    def __init__(self, name: str, device: str) -> None:
        transformers.logging.disable_progress_bar()
        transformers.logging.set_verbosity_error()
        warnings.filterwarnings("ignore", "`past_key_values`")  # Its new name is too new.
        self.tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name)
        dtype = "float32" if device == "cpu" else "auto"
        base: Any = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
        lora = peft.LoraConfig(
            r=8,
            lora_alpha=16,
            target_modules=["q_proj", "v_proj", "o_proj", "down_proj"],
            layers_to_transform=list(range(base.config.num_hidden_layers))[-12:],
            task_type="CAUSAL_LM",
        )
        self.model: Any = peft.get_peft_model(base.to(device), lora)
        self.weights = torch.nn.ParameterList(
            each for each in self.model.parameters() if each.requires_grad
        )
        self.optimizer = torch.optim.AdamW(self.weights, lr=0.002)

    def update(self, lessons: Sequence[Mapping[str, Any]]) -> None:
        for lesson in lessons:
            (self._imitation_loss if "reply" in lesson else self._grpo_loss)(lesson).backward()
        torch.nn.utils.clip_grad_norm_(self.weights, 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()

    def _imitation_loss(self, example: Mapping[str, Any]) -> Any:
        prompt = self.tokenizer.apply_chat_template(example["messages"], add_generation_prompt=True)
        reply = self.tokenizer.encode(
            example["reply"] + self.tokenizer.eos_token, add_special_tokens=False
        )
        return -self._logprobs(prompt["input_ids"], [reply]).mean()

    def _grpo_loss(self, group: Mapping[str, Any]) -> Any:
        # The ratio corrects for samples that an older version has drawn.
        new = self._logprobs(group["prompt_ids"], group["samples"])
        ratio = (new - self._padded(group["logprobs"])).exp()
        gain = self._padded([[each] for each in group["advantages"]])
        is_token = self._padded([[1.0] * len(each) for each in group["samples"]])
        return -(is_token * torch.minimum(ratio * gain, ratio.clamp(0.8, 1.2) * gain)).mean()

    def _logprobs(self, prompt: list[int], replies: list[list[int]]) -> Any:
        """The prompt is read once for all the replies."""
        cache = self.model(self._padded([prompt[:-1]]), logits_to_keep=1).past_key_values
        cache.batch_repeat_interleave(len(replies))
        ids = self._padded([prompt[-1:] + reply for reply in replies])
        logits = self.model(ids[:, :-1], past_key_values=cache).logits.float()
        return logits.log_softmax(-1).gather(2, ids[:, 1:, None])[..., 0]

    def _padded(self, rows: Sequence[Sequence[float]]) -> Any:
        return pad_sequence(list(map(torch.tensor, rows)), batch_first=True).to(self.model.device)


@spillway.traits(
    devices=["gpu", "cpu"],
    outputs="progress",
    saves=["weights", "optimizer", "updates"],
    writes_files=True,
)
class Learner:
    def __init__(self, ctx: spillway.Context, model: str, last_update: int) -> None:
        self.policy = Policy(model, ctx.device)
        self.weights, self.optimizer = self.policy.weights, self.policy.optimizer
        self.updates, self.last_update = 0, last_update

    def start(self, ctx: spillway.Context) -> None:
        if not ctx.is_restoring:
            self.publish(ctx)

    def step(self, tasks: list[spillway.Task], ctx: spillway.Context) -> None:
        self.policy.update(tasks)
        self.updates += 1
        self.publish(ctx)
        if rewards := [task["reward"] for task in tasks if "reward" in task]:
            ctx.emit({"update": self.updates, "reward": statistics.fmean(rewards)}, "progress")
        if self.updates == self.last_update:
            self.policy.model.save_pretrained(
                ctx.output_path("adapter"), save_embedding_layers=False
            )

    def publish(self, ctx: spillway.Context) -> None:
        ctx.emit(spillway.Task(spillway.llm.adapter_of(self.policy.model), update=self.updates))
