"""Which columns of a file hold its prompt, its answer and the response to learn, as its first rows show."""

import re
import shlex
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from reprise.artifacts.data.parsing.code_tests import has_tests
from reprise.artifacts.data.parsing.columns import (
    CONVERSATIONS,
    OTHER_ANSWERS,
    PANDAS_INDEX,
    USUAL_NAMES,
    Columns,
    find_columns,
    find_role,
    listed,
    spellings,
    unpacked,
    value_at,
)
from reprise.artifacts.data.parsing.messages import roles_in
from reprise.artifacts.data.parsing.options import OPTION_LISTS
from reprise.artifacts.data.readers.rows import MOST_WORDS_OF_A_NAME
from reprise.artifacts.errors import InputError
from reprise.artifacts.recipe.sections.data import NO_ANSWERS, Source

_TEXTS = ("text", "sentence", "utterance")
_LABELS = ("intent", "category", "class", "sentiment")
_ROW_NUMBER = re.compile(r"(.*[_ ])?(id|idx|index|uid|uuid|no|nr|#)|row|unnamed: 0", re.IGNORECASE)
_NUMBER = re.compile(r"[-+]?[\d.,/]+")
_MOST_WORDS_OF_A_LABEL = 5


class NoAnswersError(InputError):
    """A file has nothing that could be its answers, and they are needed."""


class ColumnRoles(NamedTuple):
    """The name of the column that plays each role, or empty if none does."""

    prompt: str
    """Beside a `prompt_template`, only a column of whole conversations."""
    input: str
    """Alpaca's, which follows its instruction."""
    answer: str
    """Without one, the answer is that of the response."""
    response: str
    has_replies: bool
    """Whether the prompt's column has the assistant's reply too."""
    is_guessed: bool
    """Whether the answer's column was told by its content alone."""


def find_roles(
    source: Source,
    sample: Sequence[Columns],
    in_template: Sequence[str],
    place: str,
    sft: bool,
    needs_answer: bool,
    may_guess: bool,
) -> ColumnRoles:
    def present(*names: str) -> list[str]:
        return [each for name in names for each in find_columns(sample, name) or spellings(sample[0], name)]

    has_none = source.answer_column == NO_ANSWERS
    has_answer = not has_none and bool(source.answer_column or present(*USUAL_NAMES["answer"], *OTHER_ANSWERS))
    names_response = bool(source.response_column or source.response_template)
    responses = [each for name in USUAL_NAMES["response"] for each in find_columns(sample, name)]

    def has_replies(column: str) -> bool:
        if names_response or (responses and column.lower() not in CONVERSATIONS):
            return False
        speakers = (roles_in(value_at(row, column)) for row in sample)
        # Beside an answer, earlier replies are examples within the prompt.
        return any("assistant" in (each[-1:] if has_answer else each) for each in speakers)

    prompt, further = "", ""
    prompts, conversations = present(*USUAL_NAMES["prompt"]), list(filter(has_replies, present(*CONVERSATIONS)))
    if source.prompt_template:
        prompt = next(filter(has_replies, in_template), "")
    elif source.prompt_column:
        prompt = find_role(sample, "prompt", source.prompt_column, place)
    elif conversations and not has_answer:
        prompt = conversations[0]
    elif sorted(each.lower() for each in prompts) == ["input", "instruction"] and (
        find_columns(sample, "input") or not has_answer
    ):
        further, prompt = prompts
    elif not prompts and (other := present(*CONVERSATIONS)):
        prompt = other[0]
    else:
        known = present(*filter(None, [source.answer_column, source.response_column]))
        known = known or present(*USUAL_NAMES["answer"], *USUAL_NAMES["response"])
        unusual = "" if prompts else _guess_prompt(sample, known, place)
        prompt = unusual or find_role(sample, "prompt", None, place)

    whole = bool(prompt) and has_replies(prompt)
    answer = response = ""
    if has_answer:
        usual = present(*USUAL_NAMES["answer"], *OTHER_ANSWERS)
        is_empty = not (source.answer_column or any(find_columns(sample, name) for name in usual))
        answer = usual[0] if is_empty and not needs_answer else find_role(sample, "answer", source.answer_column, place)
    elif not (whole or names_response or responses):
        own = [prompt, further, *in_template]
        if not has_none:
            guess = _guess_answer(sample, [prompt, *in_template]) if may_guess else ""
            answer = guess or _empty_ground_truth(sample, needs_answer)
        if not answer and (sft or (needs_answer and not has_none)):
            kind = InputError if _could_be_answers(sample, own) else NoAnswersError
            hint = (
                "" if sft else " Rows without one take a reward that needs none, such as `judge`, `http` or your own."
            )
            if not sft and has_tests(sample):
                raise InputError(f"{place}: the rows have tests, and no answers. To run them, set reward.name=code.")
            raise kind(
                f"{place}: no answer under {', '.join(USUAL_NAMES['answer'])}; the columns are {listed(sample)}. "
                f"Name the column with `answer_column`, beside `path`.{hint}"
            )
    if source.response_column or (responses and not (whole or source.response_template) and (sft or not answer)):
        response = find_role(sample, "response", source.response_column, place)
    if answer and any(roles_in(value_at(row, answer)) for row in sample):
        answer, response = "", response or answer
    return ColumnRoles(prompt, further, answer, response, whole, not has_answer)


def _empty_ground_truth(sample: Sequence[Columns], needs_answer: bool) -> str:
    """In verl's mixes, later rows may be of a data source that has one."""
    record = unpacked(sample[0].get("reward_model"))
    has_key = isinstance(record, dict) and "ground_truth" in record
    return "reward_model.ground_truth" if has_key and not needs_answer else ""


def _guess_prompt(sample: Sequence[Columns], answers: Collection[str], place: str) -> str:
    """The prompt's column where none has a usual name, or empty. `answers` are known not to be the prompt."""
    names = _names(sample)
    answers = answers or _found(sample, _LABELS)
    if answers and len(texts := _found(sample, _TEXTS)) == 1:
        return texts[0]
    if len(names) != 2:
        return ""
    for name in names:
        if len(name.split()) > MOST_WORDS_OF_A_NAME or name in (row.get(name) for row in sample):
            raise InputError(f"{place}: the file seems to have no header. Add a first line, such as prompt,answer.")
    first, second = names
    clear = [
        prompt
        for prompt, answer in (names, names[::-1])
        if _is_text(sample, prompt)
        and prompt.lower() not in OPTION_LISTS
        and (answer in answers if answers else _looks_like_answers(sample, answer, prompt))
    ]
    if len(clear) == 1:
        return clear[0]
    raise InputError(
        f"{place}: either of `{first}` and `{second}` could be the prompt. If it is `{first}`, add "
        f"{_setting('prompt_column', first)} {_setting('answer_column', second)} to the command, and else swap the "
        "two names. In a recipe, those keys stand beside `path`."
    )


def _guess_answer(sample: Sequence[Columns], prompts: Sequence[str]) -> str:
    """The answer's column where none has a usual name, or empty if there is any doubt."""
    if len(labels := [name for name in _found(sample, _LABELS) if name not in prompts]) == 1 and any(
        name.lower() in _TEXTS for name in prompts
    ):
        return labels[0]
    names = _names(sample)
    others = [name for name in names if name not in prompts]
    if len(names) != 2 or len(others) != 1:
        return ""
    if any(
        isinstance(cell, list) and not any(isinstance(each, dict) for each in cell)
        for cell in _cells(sample, others[0])
    ):
        return ""  # such lists may as well be options, rules or tags
    (prompt,) = set(names) - set(others)
    return others[0] if labels or _looks_like_answers(sample, others[0], prompt) else ""


def _could_be_answers(sample: Sequence[Columns], prompts: Sequence[str]) -> bool:
    """Whether any other column has text or numbers."""
    others = (name for name in _names(sample) if name not in (*prompts, "data_source"))
    return any(not isinstance(cell, list | dict) for name in others for cell in _cells(sample, name))


def _setting(key: str, column: str) -> str:
    return shlex.quote(f"{key}={column}")


def _found(sample: Sequence[Columns], names: Sequence[str]) -> list[str]:
    return [column for name in names for column in find_columns(sample, name)]


def _names(sample: Sequence[Columns]) -> list[str]:
    names = dict.fromkeys(name for row in sample for name in row)
    return [name for name in names if name != PANDAS_INDEX and not _ROW_NUMBER.fullmatch(name)]


def _cells(sample: Sequence[Columns], name: str) -> list[Any]:
    return [unpacked(row[name]) for row in sample if row.get(name) not in (None, "")]


def _is_text(sample: Sequence[Columns], name: str) -> bool:
    cells = _cells(sample, name)
    return 2 * sum(isinstance(cell, str) and not _NUMBER.fullmatch(cell) for cell in cells) > len(cells)


def _looks_like_answers(sample: Sequence[Columns], answer: str, prompt: str) -> bool:
    """Numbers and records look like answers, and so do short texts that repeat while the prompts do not."""
    cells, prompts = list(map(str, _cells(sample, answer))), list(map(str, _cells(sample, prompt)))
    if not cells or not _is_text(sample, answer):
        return bool(cells)
    is_short = all(len(cell.split()) <= _MOST_WORDS_OF_A_LABEL for cell in cells)
    return is_short and 4 * len(set(cells)) <= 3 * len(set(prompts)) and sum(map(len, cells)) < sum(map(len, prompts))
