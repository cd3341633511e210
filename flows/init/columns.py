"""Guesses which columns hold the prompt, the answer and a worked solution, where the data layer cannot tell."""

import re
import shlex
from collections.abc import Sequence
from contextlib import suppress
from itertools import islice
from statistics import mean
from string import ascii_uppercase
from typing import Any

from reprise.artifacts.data.parsing.code_tests import has_tests
from reprise.artifacts.data.parsing.columns import (
    KNOWN_NAMES,
    USUAL_NAMES,
    BrokenRow,
    Columns,
    listed,
    unpacked,
    value_at,
)
from reprise.artifacts.data.parsing.options import Options, option_columns
from reprise.artifacts.data.parsing.prompt_builder import CONTEXTS
from reprise.artifacts.data.readers.records import rows_by_file
from reprise.artifacts.errors import InputError
from reprise.artifacts.recipe.draft import RecipeDraft
from reprise.artifacts.recipe.sections.data import Source

_ROWS = 1000
_PAIRS = (
    ("premise", "hypothesis"),
    ("sentence1", "sentence2"),
    ("question1", "question2"),
    ("title", "text"),
    ("subject", "body"),
)
_OPTION = re.compile(r"(?:(?:option|choice|op)_?)?([a-j])|(?:option|choice|ending)_?(\d)")
_SOLUTIONS = ("solution", "extra_info.solution", "rationale", "explanation", "reasoning", "extra_info.answer")
_IDENTIFIER = re.compile(r"(^|_)(id|idx|uid|uuid|index)$|^unnamed|^__index")
_IN_A_TEMPLATE = re.compile(r"[^\W\d][\w .-]*")


class Table:
    """The first rows of the data, with their columns as they are written."""

    def __init__(self, source: Source) -> None:
        rows = (row for _, own in rows_by_file(source, KNOWN_NAMES, notes=[]) for row in own)
        self.rows: list[Columns] = [row.columns for row in islice(rows, _ROWS) if not row.problem]
        self.names = {_plain(name): name for row in self.rows for name in row}

    def values(self, name: str) -> list[Any]:
        return [value for row in self.rows if (value := value_at(row, name)) not in (None, "")]

    def first_of(self, names: Sequence[str]) -> str | None:
        """The first of these columns that most rows fill, as the file spells it."""
        return next((self.names.get(each, each) for each in names if 2 * len(self.values(each)) > len(self.rows)), None)

    @property
    def meaningful(self) -> list[str]:
        """The columns that are neither empty nor ids."""
        return [name for plain, name in self.names.items() if not _IDENTIFIER.search(plain) and self.values(name)]

    def has_tests(self, source: Source) -> bool:
        return has_tests(self.rows, source.answer_column)

    def is_text(self, name: str) -> bool:
        return bool(self.values(name)) and all(isinstance(row.get(name), str) for row in self.rows)

    def length_of(self, name: str) -> float:
        return mean([len(str(each)) for each in self.values(name)] or [0])


def put_prompt(draft: RecipeDraft, source: Source, table: Table) -> None:
    """Writes a template for a problem that is split over columns, unless the user has named the prompt."""
    if source.prompt_column or source.prompt_template or source.templated or {"instruction", "input"} <= {*table.names}:
        return
    question = table.first_of(USUAL_NAMES["prompt"])
    for pair in _PAIRS if not question and len(table.meaningful) > 2 else ():
        if all(table.first_of([name]) not in (None, source.answer_column) for name in pair):
            lines = [f"{table.names[name]}: {{{table.names[name]}}}" for name in pair]
            return draft.put("data.train.prompt_template", "\n".join(lines), "The text is in several columns")
    question = question or table.first_of(["text"])
    if (
        not question
        or len(table.meaningful) < 3
        or not all(isinstance(unpacked(each), str) for each in table.values(question))
    ):
        return
    contexts = [table.names[name] for name in CONTEXTS if name in table.names]
    contexts = [name for name in contexts if name != source.answer_column and table.is_text(name)]
    options = _option_lines(table, source, question)
    if contexts or options:
        lines = [*(f"{{{name}}}" for name in (*contexts, question)), *options]
        draft.put("data.train.prompt_template", "\n".join(lines), "The problem is in several columns")


def put_two_columns(draft: RecipeDraft, table: Table) -> bool:
    """If there are just two columns, such as a sentence and its translation, the first is the prompt."""
    if len(names := table.meaningful) != 2 or draft.has("data.train.prompt_", "data.train.answer_"):
        return False
    prompt, answer = names
    if table.first_of(USUAL_NAMES["prompt"]) == answer or table.first_of(USUAL_NAMES["answer"]) == prompt:
        prompt, answer = answer, prompt
    draft.put("data.train.prompt_column", prompt, "A guess from the columns' order. Swap the two if it is wrong")
    draft.put("data.train.answer_column", answer)
    return True


def are_named(source: Source) -> bool:
    return bool(source.answer_column and (source.prompt_column or source.prompt_template))


def _option_lines(table: Table, source: Source, question: str) -> list[str]:
    """The template's lines for multiple-choice options. There are none if the questions already show them."""
    if len(own := sorted(name for name in table.names if _OPTION.fullmatch(name))) > 1:
        names, answers = [table.names[name] for name in own], _answers(table, source)
        texts = {str(value).strip() for name in names for value in table.values(name)}
        labels = _labels(table, source, len(names))
        # `a` and `b` may be anything, such as the terms of a sum.
        is_picked = {each.strip("(). ").upper() for each in answers} <= {*labels}
        if len(own[0]) > 1 or is_picked or answers <= texts:
            return [f"{label}. {{{name}}}" for label, name in zip(labels, names, strict=True)]
    if lists := option_columns(table.rows, answer=""):
        options = Options(lists, table.rows, "", "A", source.path)
        for row in table.rows:
            with suppress(BrokenRow):
                if options.after(asked := str(value_at(row, question)), row) != asked:
                    return [f"{{{lists[0]}}}"]
    return []


def _labels(table: Table, source: Source, count: int) -> Sequence[str]:
    """The options get digits if the answers are digits, and otherwise letters."""
    answers = _answers(table, source)
    for numbers in ([str(first + step) for step in range(count)] for first in (0, 1)):
        if answers and answers <= set(numbers):
            return numbers
    return ascii_uppercase[:count]


def _answers(table: Table, source: Source) -> set[str]:
    column = source.answer_column or table.first_of(USUAL_NAMES["answer"]) or ""
    return {str(each).strip() for each in table.values(column)}


def put_solution(draft: RecipeDraft, source: Source, table: Table) -> bool:
    """Makes a maths set's column of worked solutions the response for SFT. Returns whether there is one."""
    answer = source.answer_column or table.first_of(USUAL_NAMES["answer"])
    if source.response_column or source.response_template or not answer:
        return False
    if equation := table.first_of(["equation"]):
        template = f"{{{equation}}} = {{{answer}}}"
    elif (solution := table.first_of(_SOLUTIONS)) and table.length_of(solution) > table.length_of(answer) + 20:
        if all(re.search(r"\\boxed|####", str(each)) for each in table.values(solution)):
            draft.put("data.train.response_column", solution, "What SFT teaches the model to write")
            return True
        template = f"{{{solution}}}\n#### {{{answer}}}"
    else:
        return False
    draft.put("data.train.response_template", template, "What SFT teaches the model to write")
    return True


def _guess_roles(table: Table) -> tuple[str, str] | None:
    """A prompt and an answer, for the user to confirm: usual names, or else the longest text and the last column."""
    names = table.meaningful
    answer = table.first_of(USUAL_NAMES["answer"]) or next((each for each in names if "solution" in each.lower()), None)
    others = [name for name in names if name != answer]
    prompt = table.first_of(USUAL_NAMES["prompt"]) or max(others, key=table.length_of, default=None)
    answer = answer or next((name for name in reversed(names) if name != prompt), None)
    return (prompt, answer) if prompt and answer else None


def unclear_columns(problem: str, data: str, source: Source, table: Table) -> InputError:
    if not (guess := _guess_roles(table)):
        return InputError(problem)
    prompt, answer = source.prompt_column or guess[0], source.answer_column or guess[1]
    own = f"prompt_template={source.prompt_template}" if source.prompt_template else f"prompt_column={prompt}"
    return InputError(
        f"{problem.partition(' Name the column')[0]}\nIf `{prompt}` is the prompt and `{answer}` the answer, type:\n"
        + _command(data, f"data.train.{own}", f"data.train.answer_column={answer}")
        + f"\n{to_a_judge(data)}" * ("no answer under" in problem and not source.answer_column)
    )


def to_a_judge(data: str) -> str:
    """What to type for a file of prompts alone."""
    judge = ("reward.name=judge", "reward.url=http://HOST:PORT/v1", "reward.model=NAME", "reward.rubric=What is good")
    return (
        "If the rows have no answers, a language model can grade the responses by your rubric. Fill in and type:\n"
        f"{_command(data, *judge)}\nOr name a reward function of your own, as in reward.name=mine.py:score."
    )


def require_whole_prompt(unused: Sequence[str], data: str, source: Source, table: Table) -> None:
    """Asks the user about unused text, which may be half of the problem, or may give its answer away."""
    responses = f"{source.response_column} {source.response_template}"
    unused = [name for name in unused if name not in responses and _IN_A_TEMPLATE.fullmatch(name)]
    if not unused or not (guess := _guess_roles(table)):
        return
    prompt = source.prompt_template or f"{{{guess[0]}}}"
    whole = " ".join([*(f"{{{name}}}" for name in unused), prompt])
    raise InputError(
        f"{data} has more text, in {listed([dict.fromkeys(unused)])}. If that is a part of the prompt, type:\n"
        f"{_command(data, f'data.train.prompt_template={whole}')}\nIf not, type:\n"
        f"{_command(data, f'data.train.prompt_template={prompt}')}"
    )


def _command(*words: str) -> str:
    """A command to copy. Line breaks are escaped, so that it stays on one line."""
    quoted = (f"${shlex.quote(word)}".replace("\n", "\\n") if "\n" in word else shlex.quote(word) for word in words)
    return f"  reprise init {' '.join(quoted)}"


def _plain(name: str) -> str:
    return name.strip().lower().replace(" ", "_")
