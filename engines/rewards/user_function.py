"""Calls a user's reward function with what its parameters ask for, in our words or in verl's, slime's or TRL's."""

import ast
import inspect
import json
from collections.abc import Callable
from operator import attrgetter
from typing import Any

from reprise.artifacts.errors import InputError
from reprise.artifacts.files.user_code import UserFunction
from reprise.artifacts.recipe.reward import Part
from reprise.engines.rewards.base import RewardFunction, Submission


# JOINED: Calls a user's reward function with what its parameters ask for, in our words or in verl's.
def _extra_info(submission: Submission) -> Any:
    """Data that is not in verl's schema has no such column, and gives all its other columns."""
    columns = json.loads(submission.columns)
    return columns["extra_info"] if columns.get("extra_info") is not None else columns


def _ground_truth(submission: Submission) -> Any:
    """verl hands on a record, such as Search-R1's `{"target": [...]}`, as it is."""
    holder = json.loads(submission.columns).get("reward_model")
    record = holder.get("ground_truth") if isinstance(holder, dict) else None
    return record if isinstance(record, dict) else submission.answer


_OURS: dict[str, Callable[[Submission], Any]] = {
    **{name: attrgetter(name) for name in Submission._fields},
    "columns": lambda submission: json.loads(submission.columns),
}
_VERLS: dict[str, Callable[[Submission], Any]] = {
    "data_source": attrgetter("source"),
    "solution_str": attrgetter("response"),
    "ground_truth": _ground_truth,
    "extra_info": _extra_info,
}
_VALUES = _OURS | _VERLS
PARAMETERS = frozenset(_VALUES)


def adapted(function: Callable[..., Any], key: str) -> RewardFunction:
    """`key` is the recipe's, for the error."""
    signature = inspect.signature(function)
    positions, keywords = _arguments(signature)
    try:
        signature.bind(*positions, **dict.fromkeys(keywords))
    except TypeError as error:
        raise InputError(
            f"The function of `{key}` must take (response, answer), then any of {', '.join(list(_OURS)[2:])}; "
            f"or verl's ({', '.join(_VERLS)}): {error}."
        ) from None

    def call(submission: Submission) -> Any:
        named = {name: _VALUES[name](submission) for name in keywords}
        return function(*(_VALUES[name](submission) for name in positions), **named)

    return call


def _arguments(signature: inspect.Signature) -> tuple[list[str], list[str]]:
    """What is passed by position, and what by name."""
    parameters = list(signature.parameters.values())
    named = [each.name for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    by_position = [each for each in parameters if each.kind not in (each.KEYWORD_ONLY, each.VAR_KEYWORD)]
    takes_any = any(each.kind == each.VAR_KEYWORD for each in parameters)
    is_verls = "data_source" in named[:1] or "solution_str" in named

    is_clear = bool({"response", "solution_str"} & set(named)) and all(
        each.kind != each.POSITIONAL_ONLY and (each.name in _VALUES or each.default is not each.empty)
        for each in by_position
    )
    if is_clear or (takes_any and not by_position):
        positions = []
    elif "data_source" in named[:1]:
        positions = list(_VERLS)[: max(3, len(by_position))]
    elif "prompt" in named[:1]:
        positions = ["prompt", "response", "answer"]
    else:
        positions = ["response", "answer"]

    offered = [*named, *((_VERLS if is_verls else _OURS if named else _VALUES) if takes_any else ())]
    passed = {*positions, *(each.name for each in by_position[: len(positions)])}
    return positions, [name for name in dict.fromkeys(offered) if name in _VALUES and name not in passed]


# JOINED: Whether a reward reads a row's right answer, so that a set without one cannot be graded.
_NAMES = ("answer", "ground_truth")


def reads_answer(part: Part) -> bool:
    """A service, or a function whose source does not tell, is taken to do without."""
    if not part.is_users:
        return part.name not in ("format", "http")
    function = UserFunction.parse(part.name)
    path = function.module.replace(".", "/")
    text = function.sources.get(f"{path}.py") or function.sources.get(f"{path}/__init__.py", "")
    return any(
        _uses_its_answer(node)
        for node in ast.parse(text).body
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) and node.name == function.name
    )


def _uses_its_answer(function: ast.FunctionDef | ast.AsyncFunctionDef) -> bool:
    """The parameter is found by its name, or else by its position, as `signatures` passes it."""
    positional = [each.arg for each in (*function.args.posonlyargs, *function.args.args)]
    names = {*positional, *(each.arg for each in function.args.kwonlyargs)}.intersection(_NAMES)
    if not names:
        position = 2 if positional[:1] in (["data_source"], ["prompt"]) else 1
        required = positional[: len(positional) - len(function.args.defaults)]
        names = set(required[position : position + 1]).difference(PARAMETERS)
    return any(isinstance(node, ast.Name) and node.id in names for node in ast.walk(function))
