"""Turning the rows of one file into examples: a prompt's messages, its gold answer, and for SFT its response."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, Literal, NamedTuple

from reprise.artifacts.data.parsing import code_tests
from reprise.artifacts.data.parsing.answers import answer_in, is_blank, response_in
from reprise.artifacts.data.parsing.columns import (
    PANDAS_INDEX,
    SOLUTION,
    BrokenRow,
    Columns,
    column_called,
    find_columns,
    has_text,
    listed,
    unpacked,
    value_at,
    without_nulls,
)
from reprise.artifacts.data.parsing.images import ImageReader
from reprise.artifacts.data.parsing.messages import (
    Message,
    PromptTemplate,
    Reply,
    answer_of,
    roles_in,
    split_at_reply,
    turns_in,
)
from reprise.artifacts.data.parsing.prompt_builder import PromptBuilder
from reprise.artifacts.data.parsing.roles import find_roles
from reprise.artifacts.errors import InputError
from reprise.artifacts.recipe.sections.data import NO_ANSWERS, Source

_RECORDS = ("extra_info", "reward_model", "metadata")
_NEVER_PROMPT = {SOLUTION, "explanation", "rationale", "response", "extra_info", "reward_model", "metadata"}
_CHOICES = {"choices", "options", *(f"{start}{label}" for start in ("", "option_", "choice_") for label in "abcd")}

NeedsGold = Callable[[str], bool | Literal["tests"] | None]
"""Whether the reward needs answers for a data source. With `tests`, a row's answer is its tests. With None, it
needs none, and must not be given a column that only looks like answers."""


class Example(NamedTuple):
    messages: list[Message]
    tools: list[Any] | None
    answer: str
    source: str
    """Its own `data_source`, if it has one."""
    columns: Columns
    images: list[bytes]
    reply: Reply | None
    """The response to learn, in an SFT set."""


class RowParser:
    """Parses the rows of one file. Its first rows, the `sample`, decide what each column is for."""

    def __init__(
        self,
        source: Source,
        sample: Sequence[Columns],
        place: str,
        file: str = "",
        *,
        supervised: bool = False,
        needs_gold: NeedsGold = lambda _: True,
    ) -> None:
        self._sample, self._supervised, self._title = sample, supervised, source.title
        self._is_templated = source.templated
        self._needs_gold = cache(lambda name: source.answer_column != NO_ANSWERS and needs_gold(name))
        self._source = column_called(sample, "data_source") or "data_source"
        needs_answer = any(map(self._needs_answer, sample))
        self._names_the_answer = bool(source.answer_column)
        is_code = all(map(self._needs_tests, sample))
        if is_code:
            source = code_tests.with_tests_as_answers(source, sample, place)
        self.template = PromptTemplate(source.prompt_template) if source.prompt_template else None
        in_template = self._template_columns(self.template, place) if self.template else []
        may_guess = supervised or any(self._gold_needed_by(row) is not None for row in sample)
        roles = find_roles(source, sample, in_template, place, supervised, needs_answer, may_guess)
        self._prompt, _, self._answer, self._response, self._has_replies, _ = roles
        if is_code and not source.response_column and self._response.lower() in code_tests.NEVER_IN_A_PROMPT:
            self._response = ""  # it is read with the tests
        self._response_template, in_response = None, [self._response]
        if source.response_template:
            self._response_template = PromptTemplate(source.response_template, "response_template")
            in_response = self._template_columns(self._response_template, place)
        self._has_response = bool(self._response or self._response_template)
        self._may_start = bool(self._answer) or self._has_response or not (needs_answer or supervised)
        self._is_solution = (self._answer or self._response).strip().lower().endswith(SOLUTION)
        in_prompt = in_template or [self._prompt]
        for given_away in {self._answer, self._response}.intersection(in_prompt):
            raise InputError(f"{place}: the prompt would give away the answer, `{given_away}`. Use another column.")
        self.prompt_builder = PromptBuilder(source, sample, roles, self.template, place)
        self._tools = column_called(sample, "tools") or "tools"
        self._images = ImageReader(source, sample, place, file)
        self._used = {*in_prompt, *in_response, *self.prompt_builder.taken, self._answer, self._tools}
        self._taken = {self._prompt, *self.prompt_builder.taken, self._source, PANDAS_INDEX}
        if needs_answer or not roles.is_guessed:  # else the reward may look for it under its name
            self._taken.add(self._answer)
        if is_code:
            self._taken |= {name for row in sample for name in row if name.lower() in code_tests.TEST_COLUMNS}
        if is_code or code_tests.has_tests(sample):
            self._used |= {*code_tests.NEVER_IN_A_PROMPT, "starter_code"}
        if supervised or not self._answer:
            self._taken.add(self._response)

    def example(self, columns: Columns) -> Example:
        """Raises BrokenRow."""
        column = self._images.column_of(columns)
        images = self._images.read(columns, column) if column else []
        tests = self._tests_in(columns)
        answer, reply = code_tests.as_gold(tests) if tests else self._answer_in(columns), None
        asked, started = columns, list[Message]()
        if self._may_start:
            asked, started = self.prompt_builder.without_started_turn(columns, answer, bool(images))
        if self._has_replies and asked is columns and not self._awaits_reply(columns):
            messages, reply = self._conversation(columns, len(images))
        else:
            messages = self._images.placed(self.prompt_builder.messages(asked, bool(images)), len(images))
            if tests and not self._is_templated:
                last = messages[-1]["content"]
                missing = code_tests.missing_from("\n".join(each["content"] for each in messages), tests, columns)
                messages = [*messages[:-1], messages[-1] | {"content": last + missing}]
            messages += started
            if self._supervised or (self._has_response and not self._answer):
                messages, reply = self._with_response(columns, messages, tests)
        if reply and not self._answer:
            said = answer_of(
                reply.message | {"content": "".join(each["content"] for each in [*started, reply.message])}
            )
            answer = answer_in(said, self._response or self._prompt, is_solution=self._is_solution)
        elif not answer and self._needs_answer(columns):
            raise BrokenRow("it has no answer, which the reward needs")
        return Example(
            messages,
            _tools_in(columns[self._tools]) if self._tools in columns else None,
            answer,
            str(columns.get(self._source) or ""),
            self._others(columns, column),
            images,
            reply if self._supervised else None,
        )

    def _gold_needed_by(self, columns: Columns) -> bool | Literal["tests"] | None:
        return self._needs_gold(str(columns.get(self._source) or self._title))

    def _needs_answer(self, columns: Columns) -> bool:
        return bool(self._gold_needed_by(columns))

    def _needs_tests(self, columns: Columns) -> bool:
        return self._gold_needed_by(columns) == "tests"

    def _tests_in(self, columns: Columns) -> code_tests.Tests | None:
        if not self._needs_tests(columns):
            return None
        return code_tests.tests_in(columns, self._answer, is_named=self._names_the_answer)

    def _answer_in(self, columns: Columns) -> str:
        value = value_at(columns, self._answer) if self._answer else None
        if not self._answer or (is_blank(value) and not self._needs_answer(columns)):
            return ""
        return answer_in(value, self._answer, is_solution=self._is_solution)

    def _awaits_reply(self, columns: Columns) -> bool:
        speakers = roles_in(value_at(columns, self._prompt))
        if self._answer:
            return speakers[-1:] != ["assistant"]
        return self._may_start and "assistant" not in speakers

    def _conversation(self, columns: Columns, images: int) -> tuple[list[Message], Reply]:
        turns = turns_in(value_at(columns, self._prompt), self._prompt, bool(images))
        messages, reply = split_at_reply(self.prompt_builder.with_system(columns, turns), self._prompt)
        if self.template:
            messages = self.prompt_builder.messages(columns | {self._prompt: messages}, bool(images))
        asked = [message["role"] for message in messages].index("user")
        return self._images.placed(messages, images, at=asked), reply

    def _with_response(
        self, columns: Columns, prompt: list[Message], tests: code_tests.Tests | None
    ) -> tuple[list[Message], Reply]:
        """Replies within the prompt carry no loss."""
        column = self._response or self._answer
        if self._response_template:
            text = self._response_template.fill(columns)[-1]["content"].strip()
        elif tests and not self._response:
            text = code_tests.reference_solution(tests, columns)
        elif roles := roles_in(value := value_at(columns, column)):
            if roles[0] != "assistant":
                raise BrokenRow(f"`{column}` must start with the assistant's reply, or else be the `prompt_column`")
            return split_at_reply(prompt + turns_in(value, column), column, first=len(prompt))
        else:
            text = response_in(value, column)
        return prompt, Reply({"role": "assistant", "content": text}, [len(prompt)])

    def _others(self, columns: Columns, images: str | None) -> Columns:
        others = {}
        for name in sorted(columns.keys() - self._taken - {images}):
            value = columns[name]
            others[name] = unpacked(value) if type(value) is str and name in _RECORDS else value
        return others

    def unused_text(self) -> list[str]:
        """Columns of text that the prompt lacks. Some sets split a problem over several, which is easy to miss."""
        used = {name.partition(".")[0].strip().lower() for name in (*self._used, *self.prompt_builder.joined)}
        names = dict.fromkeys(name for columns in self._sample for name in columns)
        return [
            name
            for name in names
            if name.strip().lower() not in used | _NEVER_PROMPT
            and (name.lower() in _CHOICES or has_text(self._sample, name))
        ]

    def _template_columns(self, template: PromptTemplate, place: str) -> list[str]:
        found = {name: find_columns(self._sample, name) for name in template.columns}
        unknown = [name for name, own in found.items() if not own and not any(name in row for row in self._sample)]
        if unknown or not found:
            problem = f"uses `{unknown[0]}`, which is not a column" if unknown else "uses no column"
            raise InputError(
                f"{place}: `{template.key}` {problem}. Write {{name}} for one of {listed(self._sample)}, "
                "and {{ or }} for a brace."
            )
        return [column for own in found.values() for column in own]


def _tools_in(value: Any) -> list[Any] | None:
    """The tools' descriptions, for the chat template. A column of that name may also hold something else."""
    tools = unpacked(value)
    return without_nulls(tools) if isinstance(tools, list) and all(isinstance(each, dict) for each in tools) else None
