"""TRL's side of versus_trl.py, which runs this in TRL's own environment: python trl_side.py TASK.json RESULT.json"""

import json
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from transformers import PreTrainedTokenizerFast, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from reprise.artifacts.recipe.sections.reward import Reward
from reprise.engines.rewards.base import Submission
from reprise.engines.rewards.builtin.math import MathReward

task = json.loads(Path(sys.argv[1]).read_text())
# AutoTokenizer would give this model other ids than its tokenizer.json does.
tokenizer = PreTrainedTokenizerFast.from_pretrained(task["model"], padding_side="left")
grade = MathReward(Reward())
grade.load()
result: dict[str, Any] = {"tokens": [], "accuracies": [], "generating_seconds": [], "seconds": []}


def is_right(token_ids: list[int], answer: str) -> bool:
    text = tokenizer.decode(token_ids, skip_special_tokens=True)
    return grade(Submission(text, answer, cut_off=tokenizer.eos_token_id not in token_ids))["right"]


def reward(completion_ids: list[list[int]], answer: list[str], **_: Any) -> list[float]:
    result["tokens"].append(sum(map(len, completion_ids)))
    result["generating_seconds"].append(time.time() - clock.step_began)
    return [float(is_right(*each)) for each in zip(completion_ids, answer, strict=True)]


@torch.no_grad()
def accuracy(model: Any) -> float:
    rows = task["held_out"]
    prompts = tokenizer.apply_chat_template(
        [row["prompt"] for row in rows], add_generation_prompt=True, padding=True, return_tensors="pt"
    )
    written = model.eval().generate(**prompts, max_new_tokens=task["new_tokens"], do_sample=False, use_cache=True)
    model.train()
    responses = written[:, prompts["input_ids"].shape[1] :].tolist()
    return sum(is_right(ids, row["answer"]) for ids, row in zip(responses, rows, strict=True)) / len(rows)


class Clock(TrainerCallback):
    def on_train_begin(self, _: Any, state: Any, control: Any, model: Any, **__: Any) -> None:
        self.began = time.time()
        self._check(state, control, model)

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.step_began = time.time()

    def on_step_end(self, _: Any, state: Any, control: Any, model: Any, **__: Any) -> None:
        result["seconds"].append(time.time() - self.step_began)
        self._check(state, control, model)

    def _check(self, state: Any, control: Any, model: Any) -> None:
        if task["held_out"] and state.global_step % task["every"] == 0:
            result["accuracies"].append([state.global_step, reached := accuracy(model), time.time() - self.began])
            control.should_training_stop = reached >= task["target"]


settings = dict(task["settings"])
batch_size = task["prompts"] * task["samples"]
loading = {"dtype": settings.pop("dtype"), "attn_implementation": settings.pop("attn_implementation")}
with tempfile.TemporaryDirectory() as scratch:
    config = GRPOConfig(
        scratch,
        use_cpu=True,
        seed=task["seed"],
        max_steps=task["steps"],
        num_generations=task["samples"],
        max_completion_length=task["new_tokens"],
        gradient_accumulation_steps=batch_size // settings["per_device_train_batch_size"],
        learning_rate=task["learning_rate"],
        lr_scheduler_type="constant",
        loss_type="grpo",
        beta=0.0,
        shuffle_dataset=False,
        model_init_kwargs=loading,
        save_strategy="no",
        logging_strategy="no",
        disable_tqdm=True,
        report_to="none",
        **settings,
    )
    clock, rows = Clock(), Dataset.from_list(task["rows"])
    GRPOTrainer(task["model"], reward, config, rows, processing_class=tokenizer, callbacks=[clock]).train()
Path(sys.argv[2]).write_text(json.dumps(result))
