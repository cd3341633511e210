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
    answered: float
    """The tokens after the prompts that are shared."""
    prompt: int
    answer: int
    count: int
    """Of such rows in an update, for each copy of the model."""

    @property
    def prompt_copies(self) -> float:
        """In tokens. Each answer gets a copy of its prompt's keys and values."""
        return self.answered / self.answer * self.prompt


def longest_row(job: Job, model: Outline, layout: Parallel) -> Row:
    if job.is_supervised:
        return _row_of_examples(job, model, layout)
    train, rollout = job.recipe.train, job.recipe.rollout
    prompt, answer = job.prompt_tokens - 1, rollout.max_new_tokens
    budget = _budget(job, model, layout)
    answers = math.ceil(rollout.prompts * rollout.samples / train.updates_per_step / layout.copies)
    sharing = min(rollout.samples, answers, (budget - prompt) // answer)
    of_an_answer = answer + prompt / (sharing if train.share_prompts and not model.unshareable else 1)
    tokens = min(budget, math.ceil(answers * of_an_answer))
    scored = tokens * answer / of_an_answer
    return Row(tokens, scored, scored, prompt, answer, math.ceil(answers * of_an_answer / tokens))


def _row_of_examples(job: Job, model: Outline, layout: Parallel) -> Row:
    """Only the data could tell how long a prefix they share, so each is taken to be an answer to none."""
    example, response = job.example_tokens - 1, max(1, job.example_tokens - job.prompt_tokens)
    total = math.ceil(job.recipe.train.batch_size / layout.copies) * example
    tokens = min(_budget(job, model, layout), total)
    return Row(tokens, tokens * response / example, tokens, 0, example, math.ceil(total / tokens))


def _budget(job: Job, model: Outline, layout: Parallel) -> int:
    """A row is over the recipe's if a single answer is."""
    return max(job.example_tokens - 1, 0 if model.unpackable else job.recipe.train.micro_batch_tokens * layout.context)
