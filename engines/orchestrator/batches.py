"""Hands a batch to the ranks of a model: each data-parallel copy gets handles on its own responses, and no others.

For RL, the driver decides from the groups' summaries, and sees no token and no log-probability.
"""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, groupby
from typing import Any

import pyarrow as pa

from reprise.artifacts.data.tokens.prompts import Prompt
from reprise.engines.orchestrator.ranks import Ranks, WorkerT
from reprise.engines.rollout.groups import Group, responses_of, rewarded
from reprise.engines.system.concurrency import together
from reprise.engines.system.stored import Stored
from reprise.engines.trainers.base import RefWorker, Trainer
from reprise.engines.trainers.micro_batches import loss_tokens, shared_prefixes
from reprise.engines.trainers.shares import Logprobs, Outline, Prefix, Rows, Share, divide

_REFERENCE = "reference_logprobs"


class _Responses:
    """The responses of some groups that have a reward. They are numbered through all the groups."""

    def __init__(self, groups: Sequence[Group]) -> None:
        self.summaries = rewarded(responses_of(groups))
        self._groups = groups
        self._lengths = [each.prompt_tokens + each.response_tokens for each in self.summaries]
        self._places = [
            (number, row)
            for number, group in enumerate(groups)
            for row, response in enumerate(group.responses)
            if response.reward is not None
        ]

    def divide(self, indices: Sequence[int], ranks: Ranks[WorkerT]) -> list[list[int]]:
        prefixes = [Prefix(self.summaries[own[0]].prompt_tokens, own) for _, own in self._by_group(indices)]
        return divide(prefixes, self._lengths, ranks.data_ranks)

    def rows(self, indices: Sequence[int]) -> list[Rows]:
        return [
            Rows(self._groups[number].table, [self._places[index][1] for index in own])
            for number, own in self._by_group(indices)
        ]

    def _by_group(self, indices: Sequence[int]) -> list[tuple[int, list[int]]]:
        return [(number, list(own)) for number, own in groupby(indices, key=lambda index: self._places[index][0])]


async def train_step(
    trainer: Ranks[Trainer],
    groups: Sequence[Group],
    old_policy: Ranks[RefWorker] | None = None,
    time_share: float = 0.0,
) -> dict[str, float]:
    """One RL step. Gives the trainer's metrics."""
    responses = _Responses(groups)
    outline = Outline.of([(each.reward, each.group, each.written, each.inserted) for each in responses.summaries])
    updates = [responses.divide(update, trainer) for update in await trainer.call(Trainer.plan_step, outline)]
    shares = [Share(list(own), responses.rows(list(chain(*own)))) for own in zip(*updates, strict=True)]
    scoring: list[Awaitable[Any]] = []
    if old_policy and len(updates) > 1:
        shares, scoring = _with_old_logprobs(old_policy, responses, shares)
    (metrics, *_), *_ = await together([trainer.call_each(Trainer.step, shares, time_share), *scoring])
    return metrics


def _with_old_logprobs(
    old_policy: Ranks[RefWorker], responses: _Responses, shares: list[Share]
) -> tuple[list[Share], list[Awaitable[Any]]]:
    """Starts the old policy, whose layout may differ. Each of its results has responses of just one of `shares`."""
    copies = sum(rank.reports for rank in old_policy.data_ranks)
    cuts = -(-copies // len(shares))
    pieces = [
        responses.rows(later[len(later) * cut // cuts : len(later) * (cut + 1) // cuts])
        for later in (list(chain(*share.updates[1:])) for share in shares)
        for cut in range(cuts)
    ]
    pieces += [[]] * (-len(pieces) % copies)
    calls = [
        old_policy.start_each(RefWorker.score, pieces[n : n + copies], True) for n in range(0, len(pieces), copies)
    ]
    results = [result for call in calls for result in call.results]
    shares = [replace(share, old_logprobs=results[n * cuts : (n + 1) * cuts]) for n, share in enumerate(shares)]
    return shares, [call.ended for call in calls]


async def with_reference(reference: Ranks[RefWorker], group: Group) -> Group:
    """Has a reference model with devices of its own score the group. Whoever fetches the table then gets that too."""
    responses = _Responses([group])
    shares = [responses.rows(own) for own in responses.divide(range(len(responses.summaries)), reference)]
    call = reference.start_each(RefWorker.score, shares, False)
    await call.ended
    parts = [(rows[0].numbers, result) for rows, result in zip(shares, call.results, strict=True) if rows]
    return replace(group, table=partial(_fetch_with_reference, group.table, parts))


def _fetch_with_reference(stored: Stored[pa.Table], parts: list[tuple[list[int], Stored[Logprobs]]]) -> pa.Table:
    table, found = stored(), {row: own for rows, result in parts for row, own in zip(rows, result(), strict=True)}
    return with_reference_column(table, [found.get(row) for row in range(len(table))])


def with_reference_column(table: pa.Table, logprobs: Sequence[Sequence[float] | None]) -> pa.Table:
    field = table.field(_REFERENCE)
    return table.set_column(table.column_names.index(_REFERENCE), field, pa.array(logprobs, field.type))


async def score_all(
    ranks: Ranks[WorkerT], method: Callable[[WorkerT, list[Rows], bool], Logprobs], groups: Sequence[Group], flag: bool
) -> Logprobs:
    """Brings what `Trainer.score_batch` or `RefWorker.score` gives for each response to this process."""
    responses = _Responses(groups)
    shares = responses.divide(range(len(responses.summaries)), ranks)
    results = await ranks.call_each(method, [responses.rows(own) for own in shares], flag)
    found = dict(zip(chain(*shares), chain(*results), strict=True))
    return [found[index] for index in range(len(found))]


async def fine_tune(trainer: Ranks[Trainer], examples: Sequence[Prompt], time_share: float = 0.0) -> dict[str, float]:
    """One SFT step. Gives the trainer's metrics."""
    shares = _divide_examples(trainer, examples)
    return (await trainer.call_each(Trainer.fine_tune, shares, loss_tokens(examples), time_share))[0]


async def summed_loss(trainer: Ranks[Trainer], examples: Sequence[Prompt]) -> float:
    return sum(await trainer.call_each(Trainer.summed_loss, _divide_examples(trainer, examples)))


def _divide_examples(trainer: Ranks[Trainer], examples: Sequence[Prompt]) -> list[Sequence[Prompt]]:
    lengths = [len(each.token_ids) + len(each.response_ids) for each in examples]
    return [
        [examples[index] for index in own] for own in divide(shared_prefixes(examples), lengths, trainer.data_ranks)
    ]
