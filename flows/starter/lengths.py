"""Limits on lengths, and the template's options, from the data and the model's tokenizer."""

import re
from pathlib import Path
from statistics import mean

from reprise.artifacts.data.tokenizer import Tokenizer
from reprise.artifacts.recipe.data import Data
from reprise.artifacts.recipe.draft import Draft
from reprise.artifacts.recipe.schema import Rollout
from reprise.engines.generators.base import CONTEXT_MARGIN
from reprise.engines.models.shape import read_outline
from reprise.flows.starter import tuning
from reprise.flows.starter.kinds import Kind
from reprise.flows.starter.sample import Sample

_TOKENS_AROUND_A_MESSAGE = 5
_USUAL_PROMPT, _USUAL_RESPONSE = (Data.model_fields[f"max_{each}_tokens"].default for each in ("prompt", "response"))


def put_lengths(draft: Draft, sample: Sample, kind: Kind, model: Path, on_host: bool) -> float:
    """Returns the mean tokens of a row, without the system prompt, which a step computes once."""
    tokenizer, context = Tokenizer(model), read_outline(model).max_positions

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
