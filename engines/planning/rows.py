"""The longest row that a rank can be dealt, when every prompt and answer is as long as the recipe allows."""

import math
from dataclasses import dataclass

from reprise.artifacts.recipe.schema import Parallel
from reprise.engines.models.outline import Outline
from reprise.engines.planning.job import Job


@dataclass(frozen=True)
class Row:
    """Counts are of the whole row, which the context-parallel ranks share."""

    tokens: int
    scored: float
    prompt: int
    answer: int
    count: int
    """Of such rows in an update, for each copy of the model."""

    @property
    def prompt_copies(self) -> float:
        """In tokens. Each answer gets a copy of its prompt's keys and values."""
        return self.scored / self.answer * self.prompt


def longest_row(job: Job, model: Outline, layout: Parallel) -> Row:
    train, rollout = job.recipe.train, job.recipe.rollout
    prompt, answer = job.prompt_tokens - 1, rollout.max_new_tokens
    # A row is over the budget if a single answer is.
    budget = max(prompt + answer, 0 if model.unpackable else train.micro_batch_tokens * layout.context)
    answers = math.ceil(rollout.prompts * rollout.samples / train.updates_per_step / layout.copies)
    sharing = min(rollout.samples, answers, (budget - prompt) // answer)
    of_an_answer = answer + prompt / (sharing if train.share_prompts and not model.unshareable else 1)
    tokens = min(budget, math.ceil(answers * of_an_answer))
    return Row(tokens, tokens * answer / of_an_answer, prompt, answer, math.ceil(answers * of_an_answer / tokens))
