"""Whether a reward reads a row's right answer, so that a set without one cannot be graded."""

import ast

from reprise.artifacts.recipe.reward import Part
from reprise.artifacts.user_code import UserFunction
from reprise.engines.rewards.signatures import PARAMETERS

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
