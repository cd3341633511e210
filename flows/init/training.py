"""The phases of training, with their lengths, token limits and learning rates."""

import math
import re
from pathlib import Path
from statistics import mean
from typing import NamedTuple

from reprise.artifacts.data.tokens.tokenizer import Tokenizer
from reprise.artifacts.recipe.data import Data
from reprise.artifacts.recipe.draft import Draft
from reprise.artifacts.recipe.schema import Rollout
from reprise.engines.inference.base import CONTEXT_MARGIN
from reprise.engines.models.config import ModelConfig, read_model_config
from reprise.flows.init import tuning
from reprise.flows.init.kinds import Kind, Sample

# JOINED: Limits on lengths, and the template's options, from the data and the model's tokenizer.
_TOKENS_AROUND_A_MESSAGE = 5
_USUAL_PROMPT, _USUAL_RESPONSE = (Data.model_fields[f"max_{each}_tokens"].default for each in ("prompt", "response"))


def put_lengths(draft: Draft, sample: Sample, kind: Kind, model: Path, on_host: bool) -> float:
    """Returns the mean tokens of a row, without the system prompt, which a step computes once."""
    tokenizer, context = Tokenizer(model), read_model_config(model).max_positions

    def lengths(texts: list[str]) -> list[int]:
        return [len(each) for each in tokenizer.encode(texts)]

    can_think = bool(re.search(r"\benable_thinking\b", tokenizer.template))
    if can_think:
        reason = "The responses have thinking" if sample.thinks else "The data has no thinking"
        draft.put("data.template_options.enable_thinking", sample.thinks, reason)
    thinks = str(draft.values.get("data.template_options.enable_thinking")).lower() == "true"

    responses = sorted(lengths(sample.responses))
    # A few very long rows of free text should not set the time that every evaluation takes.
    usual = responses[len(responses) * 99 // 100]
    longest = max([usual, *lengths(list(sample.dataset.labels))]) if kind == "label" else usual
    new = tuning.room_for(longest)
    if kind == "math" or not sample.has_answers or (thinks and not sample.thinks):
        new = max(new, tuning.reasoning_tokens(on_host, thinks))
    draft.put("rollout.max_new_tokens", min(new, context // 2), "A response is cut off here")
    new = int(draft.values["rollout.max_new_tokens"])

    texts = lengths(["\n".join(message["content"] for message in prompt) for prompt in sample.prompts])
    prompts = [
        own + _TOKENS_AROUND_A_MESSAGE * (len(each) + 1) for own, each in zip(texts, sample.prompts, strict=True)
    ]
    is_continued = any(message["role"] == "assistant" for prompt in sample.prompts for message in prompt)
    trained = responses[-1] + max(prompts) * is_continued  # the limit counts a conversation's turns together
    # The plan counts on this limit, so the default would cost devices a larger model.
    if not on_host or trained > _USUAL_RESPONSE // 2:
        limit = min(max(tuning.room_for(trained), tuning.LEAST_RESPONSE_LIMIT), context // 2)
        draft.put("data.max_response_tokens", limit, "Longer rows are left out of SFT")

    (system,) = lengths([draft.values.get("data.system_prompt") or ""])
    if (needed := tuning.room_for(max(prompts)) + system) > _USUAL_PROMPT:
        draft.put(
            "data.max_prompt_tokens", min(needed, context - new - CONTEXT_MARGIN), "Longer rows are not trained on"
        )

    whole, usual_rollout = (
        int(draft.values.get("data.max_prompt_tokens", _USUAL_PROMPT)) + new + CONTEXT_MARGIN,
        Rollout(),
    )
    busy = 0 if on_host else min(usual_rollout.concurrency * (round(mean(prompts)) + new), tuning.MOST_CACHE_TOKENS)
    if (cache := max(whole, busy)) > usual_rollout.cache_tokens:
        draft.put("rollout.cache_tokens", -(-cache // 1024) * 1024)
    return mean(prompts) + mean(responses)


# JOINED: The phases of training, with their lengths and learning rates.
class Course(NamedTuple):
    has_sft: bool
    has_rl: bool

    @classmethod
    def of(cls, draft: Draft, needs_rl: bool, has_working: bool) -> "Course":
        if name := draft.values.get("algorithm.name"):
            return cls(name == "sft", name != "sft")
        return cls(has_working or not needs_rl, needs_rl)

    @property
    def sft_keys(self) -> str | None:
        """What those of SFT start with. RL's are at the top, so that an override such as train.steps=20 reaches it."""
        return None if not self.has_sft else "phases.0." if self.has_rl else ""


def put_course(draft: Draft, course: Course, rows: int, on_host: bool) -> None:
    is_given = draft.has("train.steps", "train.epochs", "train.max_minutes")
    if (sft := course.sft_keys) is not None:
        draft.put(f"{sft}algorithm.name", "sft", "It learns to write the data's responses")
        draft.put(f"{sft}train.batch_size", draft.values.get("train.batch_size") or tuning.batch_size(rows))
        if course.has_rl or not is_given:
            draft.put(f"{sft}train.epochs", tuning.epochs(rows))
        if warmup := tuning.warmup_steps(_sft_steps(draft, sft, rows)):
            draft.put(f"{sft}train.optimizer.warmup_steps", warmup)
    if course.has_rl:
        if course.has_sft:
            draft.put("phases.0.name", "sft")
            draft.put("phases.1.name", "rl", "With the settings above")
        draft.put("algorithm.name", "grpo", "It learns from the rewards of its own answers")
        draft.put("rollout.prompts", min(tuning.RL_PROMPTS, rows))
        draft.put("rollout.samples", tuning.RL_SAMPLES, "Answers to each prompt, which are compared")
        if not is_given:
            draft.put("train.steps", tuning.rl_steps(on_host), "Each is on `prompts` times `samples` answers")
            if on_host:
                draft.put(
                    "train.max_minutes", tuning.HOST_MINUTES, "RL is slow on a CPU. Remove this for all the steps"
                )


def put_rates(draft: Draft, course: Course, model: ModelConfig) -> None:
    if (sft := course.sft_keys) is not None:
        rate = tuning.sft_rate(model.hidden, has_adapters=bool(draft.values.get("train.lora.rank")))
        draft.put(f"{sft}train.optimizer.learning_rate", rate, "For a model of this width")
    if course.has_rl:
        draft.put("train.optimizer.learning_rate", tuning.rl_rate(model.hidden), "For a model of this width")


def put_host_budget(draft: Draft, course: Course, tokens_per_epoch: float, model: ModelConfig) -> None:
    key = f"{course.sft_keys}train.epochs"
    if not course.has_sft or key not in draft.values or draft.is_fixed(key):
        return
    if (minutes := tuning.host_minutes(draft.values[key] * tokens_per_epoch, model)) > tuning.HOST_MINUTES:
        reason = f"On two cores, the epochs would take some {minutes:.0f} minutes. Remove this to train on them all"
        draft.put(f"{course.sft_keys}train.max_minutes", tuning.HOST_MINUTES, reason)


def put_host_validation(draft: Draft, course: Course, rows: int) -> None:
    """On a CPU, each score with its checkpoint costs as much as ten steps."""
    sft = course.sft_keys
    if sft is not None and draft.has("validation.sets.") and draft.values.get(f"{sft}train.epochs") in (2, 3):
        epoch = math.ceil(rows / draft.values[f"{sft}train.batch_size"])
        if not draft.has("validation.every"):
            draft.put(f"{sft}validation.every", epoch, "After each epoch. The best checkpoint is kept")


def _sft_steps(draft: Draft, start: str, rows: int) -> int:
    """0 where only a time budget ends them."""
    steps, epochs, size = (draft.values.get(f"{start}train.{key}") for key in ("steps", "epochs", "batch_size"))
    try:
        by_epochs = epochs and math.ceil(float(epochs) * rows / int(size or 1))
    except (ValueError, OverflowError):  # loading the recipe will say what is wrong with the override
        by_epochs = None
    return min(filter(None, [steps, by_epochs]), default=0)
