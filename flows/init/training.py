"""The training settings: SFT or RL or both, how long each trains, the token limits and the learning rates.

Whatever follows from another key is computed from the validated recipe, so that it follows the user's overrides too.
"""

import json
import math
import re
from pathlib import Path
from statistics import mean
from typing import NamedTuple

from reprise.artifacts.data.tokens.tokenizer import Tokenizer
from reprise.artifacts.recipe.draft import RecipeDraft
from reprise.artifacts.recipe.schema import Recipe
from reprise.artifacts.recipe.sections.data import Data
from reprise.artifacts.recipe.sections.train import NO_STEP_LIMIT
from reprise.engines.inference.base import CONTEXT_MARGIN
from reprise.engines.models.architecture import ModelConfig
from reprise.engines.models.config import read_model_config
from reprise.flows.init import tuning
from reprise.flows.init.kinds import DataSample, Kind, asks_for_thinking

_TOKENS_AROUND_A_MESSAGE = 5
_DEFAULT_PROMPT_TOKENS = Data.model_fields["max_prompt_tokens"].default
_DEFAULT_RESPONSE_TOKENS = Data.model_fields["max_response_tokens"].default
_DEFAULT_VALIDATIONS = 5


class Phases(NamedTuple):
    """Whether the recipe trains by SFT, by RL, or by SFT and then RL."""

    has_sft: bool
    has_rl: bool

    @classmethod
    def of(cls, draft: RecipeDraft, needs_rl: bool, has_solutions: bool) -> "Phases":
        if name := draft.values.get("algorithm.name"):
            return cls(name == "sft", name != "sft")
        return cls(has_solutions or not needs_rl, needs_rl)

    @property
    def sft_prefix(self) -> str:
        """What SFT's keys start with. RL's are at the top, so that an override such as train.steps=20 reaches RL."""
        return "phases.0." if self.has_rl else ""


def first_phase(draft: RecipeDraft, directory: Path) -> Recipe:
    """That is SFT, if the recipe has any."""
    return next(iter(draft.recipe(directory).each_phase().values()))


def put_algorithms(draft: RecipeDraft, phases: Phases) -> None:
    """Called early, since an override such as train.batch_size is valid only beside its algorithm."""
    if phases.has_rl:
        draft.put("algorithm.name", "grpo", "RL: the model learns from the rewards of its own responses")
    if phases.has_sft:
        reason = "Supervised fine-tuning: the model learns to write the data's responses"
        draft.put(f"{phases.sft_prefix}algorithm.name", "sft", reason)
    if phases.has_rl and phases.has_sft:
        draft.put("phases.0.name", "sft")
        draft.put("phases.1.name", "rl", "It uses the settings above")


def put_steps(draft: RecipeDraft, phases: Phases, rows: int, on_host: bool, directory: Path) -> None:
    """The size of a step, and how many there are."""
    is_length_given = draft.has("train.steps", "train.epochs", "train.max_minutes")
    if phases.has_rl:
        draft.put("rollout.prompts", min(tuning.RL_PROMPTS, rows), "Prompts in each step")
        draft.put("rollout.samples", tuning.RL_SAMPLES, "Responses to each prompt, which are compared with each other")
        if not is_length_given:
            draft.put("train.steps", tuning.rl_steps(on_host), "Each trains on `prompts` times `samples` responses")
            if on_host:
                draft.put("train.max_minutes", tuning.HOST_MINUTES, "RL is slow on a CPU. Remove this to run all steps")
    if phases.has_sft:
        sft = phases.sft_prefix
        draft.put(f"{sft}train.batch_size", draft.values.get("train.batch_size") or tuning.batch_size(rows))
        if phases.has_rl or not is_length_given:
            draft.put(f"{sft}train.epochs", tuning.epochs(rows))
        steps = first_phase(draft, directory).steps_for(rows)
        if steps != NO_STEP_LIMIT and (warmup := tuning.warmup_steps(steps)):
            draft.put(f"{sft}train.optimizer.warmup_steps", warmup)


def put_token_limits(
    draft: RecipeDraft, sample: DataSample, kind: Kind, model: Path, on_host: bool, directory: Path
) -> float:
    """Returns the mean tokens of a row. The system prompt is not counted, since a step computes it only once."""
    tokenizer, context = Tokenizer(model), read_model_config(model).max_positions

    def lengths(texts: list[str]) -> list[int]:
        return [len(each) for each in tokenizer.encode(texts)]

    if re.search(r"\benable_thinking\b", tokenizer.template):
        reason = "The data's responses have thinking" if sample.thinks else "The data has no thinking"
        draft.put("data.template_options.enable_thinking", sample.thinks, reason)
    thinks = asks_for_thinking(draft)

    responses = sorted(lengths(sample.responses))
    # A few very long rows of free text should not set the time that every evaluation takes.
    usual = responses[len(responses) * 99 // 100]
    longest = max([usual, *lengths(list(sample.dataset.labels))]) if kind == "label" else usual
    new = tuning.room_for(longest)
    if kind == "math" or not sample.has_answers or (thinks and not sample.thinks):
        new = max(new, tuning.reasoning_tokens(on_host, thinks))
    if sample.has_tests:  # a response repeats the prompt's starter code, with its docstring
        starters = [json.loads(each)["starter"] for each in sample.answers if each.startswith('{"script"')]
        new += max(lengths(starters), default=0)
    draft.put("rollout.max_new_tokens", min(new, context // 2), "A response is cut off after this many tokens")

    texts = lengths(["\n".join(message["content"] for message in prompt) for prompt in sample.prompts])
    prompts = [
        own + _TOKENS_AROUND_A_MESSAGE * (len(each) + 1) for own, each in zip(texts, sample.prompts, strict=True)
    ]
    is_multi_turn = any(message["role"] == "assistant" for prompt in sample.prompts for message in prompt)
    trained = responses[-1] + max(prompts) * is_multi_turn  # the limit counts a conversation's turns together
    # The memory estimate assumes rows of this length, so with the default, devices would get a smaller model.
    if not on_host or trained > _DEFAULT_RESPONSE_TOKENS // 2:
        limit = min(max(tuning.room_for(trained), tuning.LEAST_RESPONSE_LIMIT), context // 2)
        draft.put("data.max_response_tokens", limit, "Rows with a longer response are left out of SFT")

    recipe = draft.recipe(directory)
    new = max(recipe.rollout.max_new_tokens, recipe.eval_new_tokens)
    (system,) = lengths([recipe.data.system_prompt or ""])
    if (needed := tuning.room_for(max(prompts)) + system) > _DEFAULT_PROMPT_TOKENS:
        limit = min(needed, context - new - CONTEXT_MARGIN)
        draft.put("data.max_prompt_tokens", limit, "Rows with a longer prompt are not trained on")
    return mean(prompts) + mean(responses)


def put_learning_rates(draft: RecipeDraft, phases: Phases, model: ModelConfig) -> None:
    reason = "Chosen for the model's size"
    if phases.has_sft:
        rate = tuning.sft_rate(model.hidden, has_adapters=bool(draft.values.get("train.lora.rank")))
        draft.put(f"{phases.sft_prefix}train.optimizer.learning_rate", rate, reason)
    if phases.has_rl:
        draft.put("train.optimizer.learning_rate", tuning.rl_rate(model.hidden), reason)


def shorten_sft_for_a_cpu(
    draft: RecipeDraft, phases: Phases, rows: int, row_tokens: float, model: ModelConfig, directory: Path
) -> None:
    """Adds a time budget, and validates less often: on a CPU, a validation and its checkpoint cost ten steps."""
    sft, recipe = phases.sft_prefix, first_phase(draft, directory)
    if recipe.train.epochs and not draft.is_fixed(f"{sft}train.epochs"):
        minutes = tuning.host_minutes(recipe.train.epochs * rows * row_tokens, model)
        if minutes > tuning.HOST_MINUTES:
            reason = f"All epochs would take about {minutes:.0f} minutes on two cores. Remove this to run them all"
            draft.put(f"{sft}train.max_minutes", tuning.HOST_MINUTES, reason)
    epoch = math.ceil(rows / recipe.train.batch_size)
    is_less_often = epoch < recipe.steps_for(rows) <= (_DEFAULT_VALIDATIONS - 1) * epoch
    if recipe.validation.sets and is_less_often and not draft.is_fixed("validation.every"):
        draft.put(f"{sft}validation.every", epoch, "About once per epoch. The best checkpoint is kept")
