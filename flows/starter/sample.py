"""A look at the training data: how much there is, and some prompts and responses from all over it."""

import json
from dataclasses import dataclass
from typing import Any

from reprise.artifacts.data.datasets import Dataset, read_dataset
from reprise.artifacts.data.examples import NeedsGold
from reprise.artifacts.data.messages import Message
from reprise.artifacts.errors import InputError
from reprise.artifacts.recipe.data import Source

_ROWS_READ, _ROWS_KEPT = 50_000, 2_000


@dataclass(frozen=True)
class Sample:
    source: Source
    dataset: Dataset
    prompts: list[list[Message]]
    responses: list[str]
    """With their thinking and their tool calls."""
    answers: list[str]

    @classmethod
    def of(cls, source: Source, needs_gold: NeedsGold = lambda _: True) -> "Sample":
        first = None if source.limit else _ROWS_READ
        try:
            dataset = read_dataset(source, first, supervised=True)
        except InputError:
            dataset = read_dataset(source, first, needs_gold=needs_gold)  # a set for RL may have no answers
            if any(dataset.summary["answer"].to_pylist()):
                raise
        is_cut = dataset.supervised and dataset.rows == _ROWS_READ
        if is_cut and (dataset.labels or len(dataset.summary["answer"].unique()) == 1):
            dataset = read_dataset(source, supervised=True)  # the start of a sorted file lacks labels
        if dataset.rows == dataset.broken:
            raise InputError(dataset.first_broken[0])
        step = -(-dataset.rows // _ROWS_KEPT)
        rows = [
            row
            for batch in dataset.batches()
            for row in batch.select(["messages", "reply", "answer"]).take(list(range(0, len(batch), step))).to_pylist()
        ]
        return cls(
            source,
            dataset,
            [json.loads(row["messages"]) for row in rows],
            [_text_of(json.loads(row["reply"])[0]) if row["reply"] else "" for row in rows],
            [row["answer"] for row in rows],
        )

    @property
    def has_answers(self) -> bool:
        return self.dataset.supervised

    @property
    def thinks(self) -> bool:
        return self.dataset.has_thinking or any("</think>" in each for each in self.responses)

    @property
    def has_system_prompts(self) -> bool:
        return self.source.templated or all(prompt[0]["role"] == "system" for prompt in self.prompts)


def _text_of(reply: dict[str, Any]) -> str:
    calls = json.dumps(reply["tool_calls"], ensure_ascii=False) if reply.get("tool_calls") else ""
    return "\n".join(filter(None, [reply.get("reasoning_content"), reply["content"], calls]))
