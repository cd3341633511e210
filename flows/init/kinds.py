"""The kind of task that a sample of the training data shows, with its reward and its system prompt."""

import json
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from string import ascii_uppercase
from typing import Any, Literal

from reprise.artifacts.data.parsing.examples import NeedsGold
from reprise.artifacts.data.parsing.messages import Message
from reprise.artifacts.data.sets.datasets import Dataset, read_dataset
from reprise.artifacts.errors import InputError
from reprise.artifacts.recipe.draft import RecipeDraft
from reprise.artifacts.recipe.sections.data import Source
from reprise.artifacts.recipe.sections.reward import Reward
from reprise.engines.rewards.builtin.label import label_key
from reprise.flows.init import tuning

Kind = Literal["label", "json", "multiple_choice", "math", "f1", "code"]
"""A kind of task. Each has a built-in reward of the same name."""

CODE_REASON = "The rows have tests, which each response's code must pass in a sandbox"
_REASONS: dict[Kind, str] = {
    "label": "The answers are labels",
    "json": "The answers are JSON, which is compared field by field",
    "multiple_choice": "The answers name options",
    "math": "The answers are numbers or formulas",
    "f1": "The answers are free text, so this scores word overlap. Or give your own, as file.py:function",
    "code": CODE_REASON,
}
_WORDS = re.compile(r"(?<![\\a-zA-Z])[^\W\d_]{3,}")
_PICK = re.compile(r"\(?([A-Z\d])[).]?")
_NAMES_A_FORM = re.compile(r"\\boxed|Answer:|####")
_ROWS_READ, _ROWS_KEPT = 50_000, 2_000


@dataclass(frozen=True)
class DataSample:
    """The training data's summary, and up to 2,000 of its rows, evenly spaced."""

    source: Source
    dataset: Dataset
    prompts: list[list[Message]]
    responses: list[str]
    """With their thinking and their tool calls."""
    answers: list[str]
    has_tests: bool
    """Whether the answers are tests, for the `code` reward."""

    @classmethod
    def of(cls, source: Source, needs_gold: NeedsGold = lambda _: True) -> "DataSample":
        first = None if source.limit else _ROWS_READ
        has_tests = (needs := needs_gold(source.title)) == "tests"  # such rows need no solutions
        # Read for SFT, a column such as `topic` would be guessed to hold the answers. A judge needs none.
        if has_tests or (needs is None and not _has_any_answer(read_dataset(source, first, needs_gold=needs_gold))):
            dataset = read_dataset(source, first, needs_gold=needs_gold)
        else:
            try:
                dataset = read_dataset(source, first, supervised=True)
            except InputError:
                dataset = read_dataset(source, first, needs_gold=needs_gold)  # a set for RL may have no answers
                if _has_any_answer(dataset):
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
            has_tests,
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


def _has_any_answer(dataset: Dataset) -> bool:
    return any(dataset.summary["answer"].to_pylist())


def _text_of(reply: dict[str, Any]) -> str:
    calls = json.dumps(reply["tool_calls"], ensure_ascii=False) if reply.get("tool_calls") else ""
    return "\n".join(filter(None, [reply.get("reasoning_content"), reply["content"], calls]))


def find_kind(draft: RecipeDraft, sample: DataSample) -> Kind:
    """From the answers, unless the user has named one of these rewards."""
    if sample.has_tests:
        return "code"
    for kind in _REASONS:
        if draft.values.get("reward.name") == kind:
            return kind
    answers = sample.answers
    if _most(isinstance(_json_in(each), dict | list) for each in answers):
        return "json"
    if _options(sample):
        return "multiple_choice"
    if sample.dataset.labels:
        return "label"
    is_formula = (re.search(r"[\d\\]", each) and not _WORDS.search(each) for each in answers)
    return "math" if 2 * sum(map(bool, is_formula)) > len(answers) else "f1"


def has_worked_solutions(sample: DataSample) -> bool:
    """Whether the responses have reasoning besides the answer."""
    return _most(len(whole) > len(answer) + 20 for whole, answer in zip(sample.responses, sample.answers, strict=True))


def put_task(draft: RecipeDraft, sample: DataSample, kind: Kind, has_sft: bool, directory: Path) -> None:
    """The reward with its options, and a system prompt that asks for what the reward expects."""
    labels = _labels(sample) if kind == "label" else []
    if not draft.has("reward.name", "reward.parts"):
        draft.put("reward.name", kind, _REASONS[kind])
    if draft.values.get("reward.name") == "label":
        draft.put("reward.labels", labels)
        labels = list(draft.recipe(directory, "data.", "reward.").reward.labels) or labels  # the user may list others
    if draft.values.get("reward.name") == "multiple_choice":
        if (options := _options(sample)).isdecimal():
            draft.put("reward.choices", options)
        elif options[-1:] > Reward().choices[-1]:
            draft.put("reward.choices", ascii_uppercase)
    prompt = _code_prompt(draft, sample) if kind == "code" else _system_prompt(sample, kind, labels, has_sft)
    if prompt and not sample.has_system_prompts:
        draft.put("data.system_prompt", prompt)


def put_brevity(draft: RecipeDraft, sample: DataSample, kind: Kind) -> None:
    """Counts a response that is cut off as wrong, if our own system prompt asks for the answer alone."""
    thinks = sample.thinks or asks_for_thinking(draft)
    if (
        kind not in ("math", "code")
        and not thinks
        and draft.has("data.system_prompt")
        and not draft.is_fixed("data.system_prompt")
    ):
        reason = "The prompt asks for the answer alone, so a response that is cut off is wrong"
        draft.put("promote.brevity_counts", True, reason)


def asks_for_thinking(draft: RecipeDraft) -> bool:
    return str(draft.values.get("data.template_options.enable_thinking")).lower() == "true"


def _labels(sample: DataSample) -> list[str]:
    """Each label once, in its commonest spelling."""
    spellings: dict[str, str] = {}
    for label, _ in Counter(sample.dataset.summary["answer"].to_pylist()).most_common():
        spellings.setdefault(label_key(label), label)
    return sorted(spellings.values())


def _system_prompt(sample: DataSample, kind: Kind, labels: list[str], has_sft: bool) -> str:
    if kind == "label" and len(labels) <= tuning.MOST_LABELS_IN_A_PROMPT:
        joint = "; " if any("," in each for each in labels) else ", "
        return f"Classify the text as one of: {joint.join(labels)}. Reply with the label alone."
    if kind == "label":
        return "Classify the text. Reply with the label alone."
    if kind == "json":
        return _json_prompt([_json_in(each) for each in sample.answers])
    if kind == "multiple_choice" and not has_worked_solutions(sample):
        return f"Reply with the {'number' if _options(sample).isdecimal() else 'letter'} of the right option alone."
    if (
        kind == "math"
        and not has_sft
        and not _most(_NAMES_A_FORM.search(each[-1]["content"]) for each in sample.prompts)
    ):
        return "Solve the problem step by step, and put the final answer in \\boxed{}."
    return ""


def _code_prompt(draft: RecipeDraft, sample: DataSample) -> str:
    reads = {each.startswith('{"pairs"') for each in sample.answers}
    task = "as a program that reads standard input and writes standard output" if any(reads) else "with whole functions"
    unless = ", unless it names a function to write" if len(reads) > 1 else ""  # APPS and TACO have both kinds
    imports = "" if draft.has("reward.libraries", "reward.url") else " Import only the standard library."
    return f"Solve the problem in Python, {task}{unless}.{imports} Give all the code in one ```python block."


def _json_prompt(values: list[Any]) -> str:
    records = [record for each in values for record in (each if isinstance(each, list) else [each])]
    fields = Counter(name for record in records if isinstance(record, dict) for name in record)
    shape = "a JSON list of objects" if _most(isinstance(each, list) for each in values) else "a JSON object"
    if not fields or len(fields) > tuning.MOST_LABELS_IN_A_PROMPT:
        return f"Reply with {shape} alone."
    return f"Reply with {shape} alone, with these fields: {', '.join(fields)}."


def _json_in(answer: str) -> Any:
    """An object or a list of objects, or else None. Other lists are several right answers, or intervals."""
    try:
        return json.loads(answer) if re.match(r"(\[\s*)?\{", answer) else None
    except (ValueError, RecursionError):
        return None


def _options(sample: DataSample) -> str:
    """The options' letters or digits, if the prompts show options. Otherwise a letter is a label, like a grade."""
    picks = [_PICK.fullmatch(each) for each in sample.answers]
    if not all(picks):
        return ""
    shown = (
        re.search(rf"(^|[\s(]){pick[1]}[.):]\s", prompt[-1]["content"])
        if pick[1] in ascii_uppercase
        else re.search(rf"^\(?{pick[1]}[.):]\s", prompt[-1]["content"], re.MULTILINE)
        for pick, prompt in zip(picks, sample.prompts, strict=True)
        if pick
    )
    labels = sorted({pick[1] for pick in picks if pick})
    return "".join(labels) if labels[1:] and _most(shown) else ""


def _most(truths: Iterable[object]) -> bool:
    found = [bool(each) for each in truths]
    return sum(found) >= 0.8 * len(found)
