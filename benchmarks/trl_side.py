"""TRL's side of a comparison, which sides.py runs in TRL's own environment: python trl_side.py TASK.json RESULT.json"""

import json
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from transformers import PreTrainedTokenizerFast, TrainerCallback

from reprise.artifacts.files.atomic import write_text
from reprise.artifacts.recipe.sections.reward import Reward
from reprise.engines.rewards.base import Submission
from reprise.engines.rewards.builtin.math import MathReward

task = json.loads(Path(sys.argv[1]).read_text())
# AutoTokenizer would give this model other ids than its tokenizer.json does.
tokenizer = PreTrainedTokenizerFast.from_pretrained(task["model"], padding_side="left")
grade = MathReward(Reward())
result: dict[str, Any] = {"tokens": [], "accuracies": [], "generating_seconds": [], "seconds": []}


def rendered(messages: list[dict[str, Any]]) -> str:
    goes_on = messages[-1]["role"] == "assistant"
    return tokenizer.apply_chat_template(
        messages, tokenize=False, add_generation_prompt=not goes_on, continue_final_message=goes_on
    )


def is_right(token_ids: list[int], answer: str) -> bool:
    text = tokenizer.decode(token_ids, skip_special_tokens=True)
    if task["has_labels"]:
        return text.endswith(answer)
    return grade(Submission(text, answer, cut_off=tokenizer.eos_token_id not in token_ids))["right"]


def reward(completion_ids: list[list[int]], answer: list[str], **_: Any) -> list[float]:
    result["tokens"].append(sum(map(len, completion_ids)))
    result["generating_seconds"].append(time.time() - clock.step_began)
    return [float(is_right(*each)) for each in zip(completion_ids, answer, strict=True)]


def accuracy(model: Any) -> float:
    rows = task["held_out"]
    prompts = tokenizer([rendered(row["prompt"]) for row in rows], padding=True, return_tensors="pt")
    written = model.eval().generate(**prompts, max_new_tokens=task["new_tokens"], do_sample=False, use_cache=True)
    model.train()
    responses = written[:, prompts["input_ids"].shape[1] :].tolist()
    return sum(is_right(ids, row["answer"]) for ids, row in zip(responses, rows, strict=True)) / len(rows)


class Clock(TrainerCallback):
    def on_train_begin(self, _: Any, state: Any, control: Any, model: Any, **__: Any) -> None:
        if not task["is_supervised"]:
            self._check(state, control, model)

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.step_began = time.time()

    def on_step_end(self, _: Any, state: Any, control: Any, model: Any, **__: Any) -> None:
        result["seconds"].append(time.time() - self.step_began)
        self._check(state, control, model)

    def _check(self, state: Any, control: Any, model: Any) -> None:
        if task["held_out"] and state.global_step % task["steps" if task["is_supervised"] else "every"] == 0:
            result["accuracies"].append([state.global_step, reached := accuracy(model), time.time()])
            control.should_training_stop = reached >= task["target"]
        write_text(Path(sys.argv[2]), json.dumps(result))


def grpo(scratch: str, common: dict[str, Any]) -> Any:
    from trl import GRPOConfig, GRPOTrainer

    config = GRPOConfig(
        scratch,
        num_generations=task["samples"],
        max_completion_length=task["new_tokens"],
        gradient_accumulation_steps=task["prompts"] * task["samples"] // common["per_device_train_batch_size"],
        lr_scheduler_type="constant",
        loss_type="grpo",
        beta=0.0,
        shuffle_dataset=False,
        **common,
    )
    rows = Dataset.from_list([row | {"prompt": rendered(row["prompt"])} for row in task["train"]])
    return GRPOTrainer(task["model"], reward, config, rows, processing_class=tokenizer, callbacks=[clock])


def sft(scratch: str, common: dict[str, Any]) -> Any:
    from trl import SFTConfig, SFTTrainer

    common |= {"per_device_train_batch_size": 2 * task["prompts"]}
    config = SFTConfig(scratch, train_sampling_strategy="sequential", **common)
    rows = [{"prompt": rendered(row["prompt"]), "completion": row["answer"]} for row in task["train"]]
    return SFTTrainer(
        task["model"], config, train_dataset=Dataset.from_list(rows), processing_class=tokenizer, callbacks=[clock]
    )


if not task["has_labels"]:
    grade.load()
clock, settings = Clock(), dict(task["settings"])
settings |= {
    "model_init_kwargs": {"dtype": settings.pop("dtype"), "attn_implementation": settings.pop("attn_implementation")},
    "use_cpu": True,
    "seed": task["seed"],
    "max_steps": task["steps"],
    "learning_rate": task["learning_rate"],
    "save_strategy": "no",
    "logging_strategy": "no",
    "disable_tqdm": True,
    "report_to": "none",
}
with tempfile.TemporaryDirectory() as folder:
    trainer = (sft if task["is_supervised"] else grpo)(folder, settings)
    # Within one such block, the weights are cast once, and not again for each token.
    trainer.model.generate = torch.autocast("cpu", torch.bfloat16, enabled=settings["bf16"])(trainer.model.generate)
    trainer.train()
