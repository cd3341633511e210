"""Which columns of a file hold its prompt, its answer and the response to learn, as its first rows show."""

from collections.abc import Sequence
from typing import NamedTuple

from reprise.artifacts.data.columns import (
    CONVERSATIONS,
    OTHER_ANSWERS,
    USUAL_NAMES,
    Columns,
    find_columns,
    find_role,
    listed,
    spellings,
    unpacked,
    value_at,
)
from reprise.artifacts.data.conversations import roles_in
from reprise.artifacts.data.unusual_columns import could_be_answers, unusual_answer, unusual_prompt
from reprise.artifacts.errors import InputError
from reprise.artifacts.recipe.data import NO_ANSWERS, Source


class NoAnswersError(InputError):
    """A file has nothing that could be its answers, and they are needed."""


class Roles(NamedTuple):
    """The names of columns. Each is empty if there is none."""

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
    source: Source, sample: Sequence[Columns], in_template: Sequence[str], place: str, sft: bool, needs_answer: bool
) -> Roles:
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
        unusual = "" if prompts else unusual_prompt(sample, known, place)
        prompt = unusual or find_role(sample, "prompt", None, place)

    whole = bool(prompt) and has_replies(prompt)
    answer = response = ""
    if has_answer:
        usual = present(*USUAL_NAMES["answer"], *OTHER_ANSWERS)
        is_empty = not (source.answer_column or any(find_columns(sample, name) for name in usual))
        answer = usual[0] if is_empty and not needs_answer else find_role(sample, "answer", source.answer_column, place)
    elif not (whole or names_response or responses):
        own = [prompt, further, *in_template]
        answer = (
            ""
            if has_none
            else unusual_answer(sample, [prompt, *in_template]) or _empty_ground_truth(sample, needs_answer)
        )
        if not answer and (sft or (needs_answer and not has_none)):
            kind = InputError if could_be_answers(sample, own) else NoAnswersError
            raise kind(
                f"{place}: no answer under {', '.join(USUAL_NAMES['answer'])}; the columns are {listed(sample)}. "
                "Name the column with `answer_column`, beside `path`."
                + " Rows without one take a reward that needs none, such as `http` or your own."
                * (not sft)
            )
    if source.response_column or (responses and not (whole or source.response_template) and (sft or not answer)):
        response = find_role(sample, "response", source.response_column, place)
    if answer and any(roles_in(value_at(row, answer)) for row in sample):
        answer, response = "", response or answer
    return Roles(prompt, further, answer, response, whole, not has_answer)


def _empty_ground_truth(sample: Sequence[Columns], needs_answer: bool) -> str:
    """In verl's mixes, later rows may be of a data source that has one."""
    record = unpacked(sample[0].get("reward_model"))
    return (
        "reward_model.ground_truth"
        if not needs_answer and isinstance(record, dict) and "ground_truth" in record
        else ""
    )
