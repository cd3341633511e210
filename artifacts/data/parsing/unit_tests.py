"""Makes a row's unit tests into one script that runs them all, and finds the names that a response must define.

The tests are only parsed here, never run.
"""

import ast
import builtins
import sys
import warnings
from collections.abc import Iterable, Iterator
from typing import TypedDict

from reprise.artifacts.data.parsing.columns import BrokenRow

_Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef
_GIVEN = {*dir(builtins), "exit", "quit"}
_RUN_A_CLASS = """
import unittest
_result = unittest.defaultTestLoader.loadTestsFromTestCase({}).run(unittest.TestResult())
assert _result.wasSuccessful()
"""


class UnitTests(TypedDict):
    script: str
    names: list[str]
    """What the script takes from the response. All else, such as `abs` or `math`, is beyond the response's reach."""
    starter: str
    """The prompt, if it is Python code that the response continues."""


def unit_tests(code: str, entry_point: str, prompt: str, solution: str) -> UnitTests:
    """Raises BrokenRow. All but the `code` of the tests may be empty."""
    if (tests := parsed(code)) is None:
        raise BrokenRow("its tests are not valid Python")
    if (entry := parsed(entry_point)) is None:
        raise BrokenRow("its `entry_point` is not the name of a function")
    start = parsed(prompt) or parsed(with_a_body(prompt))
    start_lines = start.body if start and any(isinstance(each, _Definition) for each in start.body) else []
    starter = prompt if start_lines else ""
    wanted = used_names(entry.body) or [each.name for each in start_lines if isinstance(each, _Definition)][-1:]
    lines = [each for each in tests.body if not _is_for_a_test_runner(each)]
    lines += ast.parse("\n".join(_missing_calls(lines, entry_point or "".join(wanted)))).body
    _require_assertions(lines)

    reference = parsed(whole_solution(starter, solution)) if solution else None
    known = reference.body if reference else []
    helpers, own = bound_names(start_lines, nested=False) - {*wanted}, bound_names(lines, nested=True)
    free = [name for name in used_names(lines) if name not in own | helpers]
    imports = [
        each for each in known if isinstance(each, ast.Import | ast.ImportFrom) and bound_names([each]) & {*free}
    ]
    defined = {*wanted, *bound_names(known)} - bound_names(imports)
    owners = {
        node.value.id for node in _walk(lines) if isinstance(node, ast.Attribute) and type(node.value) is ast.Name
    }
    others = [name for name in free if name not in defined | bound_names(imports) | _GIVEN]
    modules = [name for name in others if name in owners and name in sys.stdlib_module_names]
    unknown = [name for name in others if name not in modules]
    if defined and "*" in own | helpers:
        unknown = []
    if unknown and known:
        raise BrokenRow(f"its tests use `{unknown[0]}`, which neither they nor the row's solution define")
    if not (names := [name for name in free if name in defined or name in unknown]):
        raise BrokenRow("its tests call no function of the response. Name one in a column `entry_point`")
    script = [*(f"import {name}" for name in modules), *map(ast.unparse, [*imports, *lines])]
    return UnitTests(script="\n".join(script), names=names, starter=starter)


def parsed(code: str) -> ast.Module | None:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of escapes such as "\d"
            return ast.parse(code)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None


def with_a_body(starter: str) -> str:
    """A starter that ends with the first line of a function, made into valid code."""
    last = starter.rstrip().rpartition("\n")[2]
    return f"{starter.rstrip()}\n{last.removesuffix(last.lstrip())}    pass\n" if last.endswith(":") else starter


def whole_solution(starter: str, solution: str) -> str:
    """HumanEval's solutions are only the body that follows the starter."""
    is_a_body = solution.lstrip("\r\n")[:1].isspace()
    return f"{starter.rstrip()}\n{solution}" if starter and is_a_body else solution


def imported_packages(code: str) -> set[str]:
    """What the code imports at its top level, apart from the standard library."""
    lines = tree.body if (tree := parsed(code)) else []
    names = [each.name for line in lines if isinstance(line, ast.Import) for each in line.names]
    names += [line.module or "" for line in lines if isinstance(line, ast.ImportFrom)]
    return {name.partition(".")[0] for name in names} - sys.stdlib_module_names


def _is_for_a_test_runner(line: ast.stmt) -> bool:
    if isinstance(line, ast.ImportFrom):
        return line.module == "solution"
    return isinstance(line, ast.If | ast.Expr) and any(
        isinstance(node, ast.Attribute) and ast.unparse(node) in ("unittest.main", "pytest.main")
        for node in ast.walk(line)
    )


def _missing_calls(lines: list[ast.stmt], entry_point: str) -> Iterator[str]:
    """Tests that are defined and never called would pass any response."""
    used = used_names(lines)
    for line in lines:
        if isinstance(line, ast.ClassDef):
            if any(ast.unparse(base).endswith("TestCase") for base in line.bases):
                yield _RUN_A_CLASS.format(line.name)
            elif line.name.startswith("Test") and line.name not in used:
                raise BrokenRow(f"its test `{line.name}` needs pytest. Use functions, or unittest.TestCase")
        elif isinstance(line, ast.FunctionDef | ast.AsyncFunctionDef) and line.name not in used:
            if line.name == "check" and line.args.args:
                if not entry_point:
                    raise BrokenRow("its tests define `check`, and no `entry_point` names the function to check")
                yield f"check({entry_point})"
            elif line.name.startswith("test"):
                if line.args.args or isinstance(line, ast.AsyncFunctionDef):
                    raise BrokenRow(f"its test `{line.name}` needs pytest. Use a plain function without arguments")
                yield f"{line.name}()"


def _require_assertions(lines: list[ast.stmt]) -> None:
    used = used_names(lines)
    nodes = _walk(each for each in lines if not isinstance(each, _Definition) or each.name in used)
    if not any(isinstance(each, ast.Assert | ast.Raise) or getattr(each, "attr", "")[:6] == "assert" for each in nodes):
        raise BrokenRow("its tests run no `assert`, so any response would pass")


def _walk(lines: Iterable[ast.AST]) -> Iterator[ast.AST]:
    return (node for line in lines for node in ast.walk(line))


def used_names(lines: list[ast.stmt]) -> list[str]:
    names = (node.id for node in _walk(lines) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load))
    return list(dict.fromkeys(names))


def bound_names(lines: Iterable[ast.stmt], nested: bool = False) -> set[str]:
    """The names that these lines define. `nested` counts those within their functions and classes too."""
    names = set()
    for line in lines:
        for node in [line] if isinstance(line, _Definition) and not nested else ast.walk(line):
            if isinstance(node, ast.alias):
                names.add(node.asname or node.name.partition(".")[0])
            elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                names.add(node.id)
            elif isinstance(node, ast.arg):
                names.add(node.arg)
            elif isinstance(node, _Definition | ast.ExceptHandler) and node.name:
                names.add(node.name)
    return names
