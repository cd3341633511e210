"""A user's reward function, which is called with what its parameters ask for, in our names or in verl's."""

import ast
import inspect
import json
from collections.abc import Callable
from operator import attrgetter
from typing import Any

from reprise.artifacts.errors import InputError
from reprise.artifacts.files.user_code import UserFunction
from reprise.artifacts.recipe.sections.reward import Part
from reprise.engines.rewards.base import BaseReward, Submission


def _extra_info(submission: Submission) -> Any:
    """The row's `extra_info` column. For data that is not in verl's schema, all of the row's other columns."""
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
    "conversation": lambda submission: json.loads(submission.conversation),
}
_VERLS: dict[str, Callable[[Submission], Any]] = {
    "data_source": attrgetter("source"),
    "solution_str": attrgetter("response"),
    "ground_truth": _ground_truth,
    "extra_info": _extra_info,
}
_VALUES = _OURS | _VERLS


class UserReward(BaseReward):
    """A function that the recipe names as `module:function` or `file.py:function`."""

    is_external = True

    def __init__(self, options: Part, key: str) -> None:
        """`key` names it within the `reward` section, for errors."""
        super().__init__(options)
        self._key = key

    @property
    def needs_gold(self) -> bool:  # type: ignore[override]
        """Read from its source, which is not run. A function whose source does not tell is taken to do without."""
        function = UserFunction.parse(self.options.name)
        path = function.module.replace(".", "/")
        text = function.sources.get(f"{path}.py") or function.sources.get(f"{path}/__init__.py", "")
        return any(
            _uses_its_answer(node)
            for node in ast.parse(text).body
            if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) and node.name == function.name
        )

    def load(self) -> None:
        self._function = UserFunction.parse(self.options.name).load()
        signature = inspect.signature(self._function)
        self._positions, self._keywords = _arguments(signature)
        try:
            signature.bind(*self._positions, **dict.fromkeys(self._keywords))
        except TypeError as error:
            raise InputError(
                f"The function of `reward.{self._key}` must take (response, answer), then any of "
                f"{', '.join(list(_OURS)[2:])}; or verl's ({', '.join(_VERLS)}): {error}."
            ) from None

    def __call__(self, submission: Submission) -> Any:
        named = {name: _VALUES[name](submission) for name in self._keywords}
        return self._function(*(_VALUES[name](submission) for name in self._positions), **named)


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


def _uses_its_answer(function: ast.FunctionDef | ast.AsyncFunctionDef) -> bool:
    """The parameter is found by its name, or else by its position, as `_arguments` passes it."""
    positional = [each.arg for each in (*function.args.posonlyargs, *function.args.args)]
    names = {*positional, *(each.arg for each in function.args.kwonlyargs)}.intersection(("answer", "ground_truth"))
    if not names:
        position = 2 if positional[:1] in (["data_source"], ["prompt"]) else 1
        required = positional[: len(positional) - len(function.args.defaults)]
        names = set(required[position : position + 1]).difference(_VALUES)
    return any(isinstance(node, ast.Name) and node.id in names for node in ast.walk(function))
