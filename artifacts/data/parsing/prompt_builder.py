"""Building a prompt's messages from a row's columns, with its passage, options and any started turn (prefill)."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any

from reprise.artifacts.data.parsing.columns import (
    CONVERSATIONS,
    BrokenRow,
    Columns,
    column_called,
    is_text,
    unpacked,
    value_at,
)
from reprise.artifacts.data.parsing.messages import (
    STARTED,
    Message,
    PromptTemplate,
    Turn,
    messages_in,
    roles_in,
    turns_in,
)
from reprise.artifacts.data.parsing.options import (
    OPTION_LISTS,
    Options,
    has_options,
    late_options,
    may_hold_options,
    option_columns,
    options_in,
)
from reprise.artifacts.data.parsing.roles import ColumnRoles
from reprise.artifacts.recipe.sections.data import Source

CONTEXTS = ("body", "context", "passage", "paragraph", "story", "article", "background")
_OTHER_FORMS = ("from", "tool_calls", "function_call")
# The keys that mark a started turn in the APIs of Mistral and DeepSeek, and of Qwen and Kimi.
_MARKS = ("prefix", "partial")
_OPEN_END = re.compile(r"([:\uff1a]|<\w+>)$")
_MID_SENTENCE = re.compile(r"([,\uff0c=(\[{]|```\w+|\b(is|are|equals|that|the|because))$")
_OPENING = re.compile(r"(\w+[,.!] )?let(['\u2019]s| us| me) [a-z -]+[.!\u2026]*", re.IGNORECASE)
# What looks like a result and is not: a tag, a step's number, and "A" or "I" as a word.
_NO_RESULT = re.compile(r"</?\w+>|\b[Ss]tep \d+|\b(A(?! is\b)|I|a)(?= [a-z]|')")
_RESULT = re.compile(r"\d|\\boxed\{.")


class PromptBuilder:
    """Builds the prompts of one file's rows."""

    def __init__(
        self, source: Source, sample: Sequence[Columns], roles: ColumnRoles, template: PromptTemplate | None, place: str
    ) -> None:
        self._template, self._prompt, self._input = template, roles.prompt, roles.input
        named = template.columns if template else [roles.prompt]
        self._chat = next((name for name in named if any(roles_in(value_at(row, name)) for row in sample)), "")
        self._is_conversation = self._chat.lower() in CONVERSATIONS
        # ShareGPT and Alpaca keep these in columns of their own.
        has_system = roles.has_replies or roles.input or self._is_conversation
        self._system = column_called(sample, "system") if has_system else ""
        self._history = column_called(sample, "history") if roles.input else ""
        self.taken = {self._input, self._system, self._history} - {""}
        """Columns beside the prompt's own that the reward does not get."""

        def options(columns: Sequence[str]) -> Options:
            return Options(columns, sample, roles.answer, source.first_option, place)

        self._lists = {name: options([name]) for name in named if template and _lists_options(sample, name)}
        self._source, self._answer, self._place = source, roles.answer, place
        self._own = {roles.prompt, roles.answer, roles.response}
        self._joins = not (template or source.templated or self._chat or self._input)
        self._passages = {name for row in sample for name in self._contexts(row) if is_text(row[name])}
        self._options = None
        if self._joins and (columns := option_columns(sample, roles.answer)) and self._own.isdisjoint(columns):
            self._options = options(columns)
        self.joined: dict[str, None] = {}
        """The columns that were added to prompts automatically: a passage before the question, and options after."""

    def without_started_turn(self, columns: Columns, answer: str, has_images: bool) -> tuple[Columns, list[Turn]]:
        """Splits off a last assistant message that the model is to continue. An empty one is dropped."""
        value = value_at(columns, self._chat) if self._chat else None
        if roles_in(value)[-1:] != ["assistant"]:
            return columns, []
        *earlier, last = turns_in(value, self._chat, has_images)
        if not earlier or not _is_started(last, answer, in_a_conversation=self._is_conversation):
            return columns, []
        started = [{"role": "assistant", "content": last["content"], STARTED: True}] if last["content"].strip() else []
        return columns | {self._chat: earlier}, started

    def messages(self, columns: Columns, has_images: bool) -> list[Message]:
        if self._chat and _has_another_form(value := unpacked(value_at(columns, self._chat))):
            columns = columns | {self._chat: turns_in(value, self._chat, has_images)}
        if self._template:
            lines = {name: options.lines(columns) for name, options in self._lists.items()}
            for name in self._template.columns:
                if (
                    name.lower() in OPTION_LISTS
                    and name not in lines
                    and options_in(value_at(columns, name)) is not None
                ):
                    lines[name] = self._late_options([name], columns).lines(columns)
            return self.with_system(columns, self._template.fill(columns | lines, has_images))
        value = value_at(columns, self._prompt)
        if self._input:
            return self.with_system(columns, self._alpaca(columns, value))
        messages = messages_in(value, self._prompt, has_images)
        if self._joins and (self._options or any(_joinable(tuple(columns)))):
            messages[-1]["content"] = self._whole(messages[-1]["content"], columns)
        return self.with_system(columns, messages) if self._system else messages

    def with_system(self, columns: Columns, messages: list[Message]) -> list[Message]:
        system = columns.get(self._system) if self._system else None
        if isinstance(system, str) and system.strip() and messages[0]["role"] != "system":
            return [{"role": "system", "content": system}, *messages]
        return messages

    def _whole(self, question: str, columns: Columns) -> str:
        passages = {
            name: text
            for name in self._contexts(columns)
            if isinstance(text := columns[name], str) and (name in self._passages or is_text(text))
        }
        options = self._options
        if not options and _joinable(tuple(columns))[1]:
            names = option_columns([columns], self._answer)
            options = self._late_options(names, columns) if names and self._own.isdisjoint(names) else None
        self.joined |= dict.fromkeys([*passages, *(options.columns if options else ())])
        asked = options.after(question, columns) if options else question
        return "\n".join([*(each for each in passages.values() if each.strip() not in question), asked])

    def _contexts(self, columns: Columns) -> list[str]:
        names = () if self._source.prompt_column else _joinable(tuple(columns))[0]
        return [name for name in names if name not in self._own]

    def _late_options(self, names: Sequence[str], columns: Columns) -> Options:
        return late_options(names, columns, self._answer, self._source.first_option, self._place)

    def _alpaca(self, columns: Columns, instruction: Any) -> list[Message]:
        parts = [each for each in (instruction, columns.get(self._input)) if each == each and each not in (None, "")]
        pairs = columns.get(self._history) or []
        if not (isinstance(pairs, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in pairs)):
            raise BrokenRow(f"`{self._history}` must be a list of pairs of an instruction and its response")
        earlier = [
            {"role": role, "content": str(text)}
            for pair in pairs
            for role, text in zip(("user", "assistant"), pair, strict=True)
        ]
        return earlier + messages_in("\n\n".join(map(str, parts)), self._prompt)


@lru_cache(maxsize=64)
def _joinable(names: tuple[str, ...]) -> tuple[list[str], bool]:
    """The columns that are named like a passage, and whether any is named like options."""
    contexts = [name for usual in CONTEXTS for name in names if name.strip().lower() == usual]
    return contexts, any(map(may_hold_options, names))


def _lists_options(sample: Sequence[Columns], name: str) -> bool:
    """Text that looks like a list stays text, unless the column's name says otherwise."""
    has_strings = any(isinstance(value_at(row, name), str) for row in sample)
    return (name.lower() in OPTION_LISTS or not has_strings) and has_options(sample, name)


def _has_another_form(value: Any) -> bool:
    return isinstance(value, list) and any(
        isinstance(each, dict) and any(map(each.get, _OTHER_FORMS)) for each in value
    )


def _is_started(turn: Turn, answer: str, *, in_a_conversation: bool) -> bool:
    """Whether the assistant's last message is to be continued. Its mark or its form decides, and never the answer.

    Raises BrokenRow if an unmarked start might give the answer away.
    """
    text = turn["content"].strip()
    if turn.get("tool_calls"):
        return False
    if marks := [turn[mark] for mark in _MARKS if isinstance(turn.get(mark), bool)]:
        return any(marks)
    # A column of conversations has finished replies as a rule.
    if not (_OPEN_END.search(text[-100:]) or (not in_a_conversation and _is_unfinished(text))):
        return False
    if answer and _may_state(_NO_RESULT.sub(" ", text), answer):
        raise BrokenRow(
            "the assistant's last message looks unfinished, and may give away the answer "
            "(`prefix: true` in it has it continued, and `prefix: false` makes it a finished reply)"
        )
    return True


def _is_unfinished(text: str) -> bool:
    is_thinking = "<think>" in text and "</think>" not in text
    return not text or is_thinking or bool(_MID_SENTENCE.search(text[-100:]) or _OPENING.fullmatch(text))


def _may_state(text: str, answer: str) -> bool:
    """Whether the text may state the answer. Any number may, since a number has many spellings."""
    answers = [answer]
    if answer.startswith('["'):
        with suppress(ValueError, RecursionError):
            answers += map(str, json.loads(answer))
    named = "|".join(map(re.escape, answers))
    return bool(_RESULT.search(text) or re.search(rf"(?<![a-z])(?:{named})(?![a-z])", text, re.IGNORECASE))
