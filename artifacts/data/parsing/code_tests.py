"""Reading the tests of a coding problem, in the forms of HumanEval, MBPP, APPS, TACO, CodeContests and verl.

They become the row's gold answer: one JSON object, which is `UnitTests`, `Calls` or `Pairs`.
"""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, TypedDict

from reprise.artifacts.data.parsing.answers import is_blank
from reprise.artifacts.data.parsing.columns import (
    USUAL_NAMES,
    BrokenRow,
    Columns,
    find_columns,
    listed,
    unpacked,
    value_at,
)
from reprise.artifacts.data.parsing.unit_tests import UnitTests, unit_tests, whole_solution
from reprise.artifacts.errors import InputError
from reprise.artifacts.recipe.sections.data import Source

_SETUP = ("test_imports", "test_setup_code")
_TESTS = (
    *("test_list", "test", "tests", "unit_tests", "test_cases", "test_code"),
    *("input_output", "public_tests", "private_tests", "generated_tests"),
)
_STATEMENTS = ("text", "description", "content")
_SIDES = ("inputs", "outputs")
_SOLUTIONS = ("canonical_solution", "code", "solution")
TEST_COLUMNS = (*_SETUP, *_TESTS, *_SIDES)
NEVER_IN_A_PROMPT = (*TEST_COLUMNS, *_SOLUTIONS, "solutions", "incorrect_solutions", "challenge_test_list")
_ASSERTION = re.compile(r"^\s*(assert\b|self\.assert)", re.MULTILINE)


class Calls(TypedDict):
    function: str
    calls: list[tuple[list[Any], list[Any]]]
    """The arguments of each call, and the results that count as right."""


class Pairs(TypedDict):
    pairs: list[tuple[str, str]]
    """Each standard input, and what the program must print for it."""


Tests = UnitTests | Calls | Pairs


def tests_column(sample: Sequence[Columns]) -> str:
    """A column that is named for tests, as the rows spell it. Empty if there is none."""
    return next((each for name in (*_TESTS, "outputs") for each in find_columns(sample, name)), "")


def with_tests_as_answers(source: Source, sample: Sequence[Columns], place: str) -> Source:
    """Names the columns of a file of coding problems, where the user has not."""
    answers = [each for name in USUAL_NAMES["answer"] for each in find_columns(sample, name)]
    if not (column := source.answer_column or tests_column(sample) or next(iter(answers), "")):
        raise InputError(
            f"{place}: the `code` reward needs tests, and there are none under {', '.join(_TESTS)}; the columns are "
            f"{listed(sample)}. Name the column with `answer_column`, beside `path`."
        )
    prompts = [each for name in (*USUAL_NAMES["prompt"], *_STATEMENTS) for each in find_columns(sample, name)]
    is_open = not (source.prompt_column or source.prompt_template) and prompts and prompts[0].lower() in _STATEMENTS
    return source.model_copy(update={"answer_column": column} | ({"prompt_column": prompts[0]} if is_open else {}))


def has_tests(sample: Sequence[Columns], answer: str | None = None) -> bool:
    """Whether most rows look like coding problems, though their tests may be unusable. `answer` names their column."""

    def looks_so(columns: Columns) -> bool:
        if answer:
            return any(map(_looks_like_tests, _cells(columns, [answer])))
        # A column of answers may as well have code to write, or a record with the fields `input` and `output`.
        golds = [each for each in _cells(columns, USUAL_NAMES["answer"]) if not isinstance(each, str)]
        golds = [each for each in golds if not (isinstance(each, dict) and "input" in each)]
        has_sides = [type(each) for each in _cells(columns, _SIDES)] == [list, list]
        return has_sides or any(map(_looks_like_tests, [*_cells(columns, _TESTS), *golds]))

    return 2 * sum(map(looks_so, sample)) > len(sample)


def tests_in(columns: Columns, column: str = "", *, is_named: bool = False) -> Tests:
    """Raises BrokenRow. `column` is the gold's, which is read if the user has named it or no other has tests."""
    cells = [] if is_named else _cells(columns, _TESTS)
    if not (cells or is_named) and len(sides := _cells(columns, _SIDES)) == len(_SIDES):
        cells = [dict(zip(_SIDES, sides, strict=True), fn_name=value_at(columns, "fn_name"))]
    cells = cells or _cells(columns, [column] if column else [])
    code: list[str] = []
    cases: list[tuple[Any, Any]] = []
    function = ""
    for cell in (each for whole in cells for each in (whole if isinstance(whole, list) else [whole])):
        if isinstance(cell, str):
            code.append(cell)
        elif not isinstance(cell, dict):
            raise BrokenRow("its tests are neither Python code nor pairs of `input` and `output`")
        elif any(frozenset(cell) == each.__required_keys__ for each in (UnitTests, Calls, Pairs)):
            return cell  # type: ignore[return-value]  # the gold of a stored rollout
        elif scripts := cell.get("assert_case") or cell.get("functional"):
            code += _texts(scripts)
        else:
            cases += _cases(cell, in_a_list=not any(cell is each for each in cells))
            function = str(cell.get("fn_name") or function)
    if code and cases:
        raise BrokenRow("it has both unit tests and pairs of input and output. Name one column with `answer_column`")
    if cases:
        return _calls(function, cases) if function else _pairs(cases)
    if not code:
        raise BrokenRow(f"it has no tests, which the `code` reward needs. Its columns are: {listed([columns])}")
    setup = [line for cell in _cells(columns, _SETUP) for line in _texts(cell)]
    entry_point, prompt = _text(columns, "entry_point").strip(), _text(columns, "prompt")
    return unit_tests("\n".join([*setup, *code]), entry_point, prompt, _text(columns, *_SOLUTIONS))


def as_gold(tests: Tests) -> str:
    return json.dumps(tests, default=str)


def reference_solution(tests: Tests, columns: Columns) -> str:
    """The row's own solution, as a model is to write it. Raises BrokenRow."""
    solution = _text(columns, *_SOLUTIONS)
    if not solution and (listing := _cells(columns, ["solutions"])) and isinstance(listing[0], list):
        solution = str(listing[0][0])
    if not solution:
        raise BrokenRow("it has no solution to learn. Name its column with `response_column`, beside `path`")
    whole = whole_solution(str(tests.get("starter", "")), solution).replace("\r\n", "\n").strip()
    return whole if "```" in whole else f"```python\n{whole}\n```"


def missing_from(prompt: str, tests: Tests, columns: Columns) -> str:
    """What to add to a prompt that does not say what the tests will call. MBPP's do not."""
    fields: dict[str, Any] = dict(tests)
    names = [fields["function"]] if "function" in fields else fields.get("names", [])
    if all(re.search(rf"(?:`|\bclass ){name}\b|\b{name}\(|\bdef {name}\b", prompt) for name in map(re.escape, names)):
        return ""
    if starter := _text(columns, "starter_code"):
        return f"\n\nStart from this code:\n```python\n{starter.rstrip()}\n```"
    asked = f"\n\nYour code must define {' and '.join(f'`{name}`' for name in names)}"
    # One test shows the arguments and the form of the result. With all in sight, a response could just repeat them.
    first, *hidden = [line for line in fields.get("script", "").splitlines() if line.startswith("assert ")] or [""]
    return f"{asked}, and pass tests such as:\n{first}" if hidden else f"{asked}."


def _looks_like_tests(cell: Any) -> bool:
    first = cell[0] if isinstance(cell, list) else cell
    if isinstance(first, dict):
        return any(first.keys() >= keys for keys in ({*_SIDES}, {"input", "output"}, {"assert_case"}, {"functional"}))
    return isinstance(first, str) and bool(_ASSERTION.search(first))


def _cells(columns: Columns, names: Sequence[str]) -> list[Any]:
    cells = (unpacked(value_at(columns, name), any_list=True) for name in names)
    return [each for each in cells if not is_blank(each)]


def _text(columns: Columns, *names: str) -> str:
    return next((value for name in names if isinstance(value := value_at(columns, name), str) and value.strip()), "")


def _texts(cell: Any) -> list[str]:
    return list(map(str, cell)) if isinstance(cell, list) else [str(cell)]


def _cases(record: dict[str, Any], in_a_list: bool) -> list[tuple[Any, Any]]:
    inputs, outputs = (record.get(side, record.get(side[:-1])) for side in _SIDES)
    if inputs is None or outputs is None:
        raise BrokenRow(f"its tests have no `inputs` and `outputs`, but {listed([record])}")
    if record.get("testtype") == "functional" and not record.get("fn_name"):
        raise BrokenRow("its tests call a function, and no `fn_name` in them names it")
    if in_a_list or not (isinstance(inputs, list) and isinstance(outputs, list)):
        return [(inputs, outputs)]
    if len(inputs) != len(outputs):
        raise BrokenRow(f"its tests have {len(inputs)} inputs and {len(outputs)} outputs")
    return list(zip(inputs, outputs, strict=True))


def _pairs(cases: list[tuple[Any, Any]]) -> Pairs:
    def stream(value: Any, name: str) -> str:
        value = value.get(name) if isinstance(value, dict) else value
        lines = value if isinstance(value, list) else [value]
        if any(not isinstance(each, str | int | float) for each in lines):
            raise BrokenRow("its inputs and outputs are not text, and no `fn_name` names a function to call with them")
        return "\n".join(map(str, lines))

    pairs = [(stream(given, "stdin"), stream(wanted, "stdout")) for given, wanted in cases]
    if not any(wanted.strip() for _, wanted in pairs):
        raise BrokenRow("its expected outputs are all empty, so a program that does nothing would pass")
    return Pairs(pairs=pairs)


def _calls(function: str, cases: list[tuple[Any, Any]]) -> Calls:
    if not function.isidentifier():
        raise BrokenRow("its `fn_name` is not the name of a function")
    # APPS wraps the results of some problems in a list, and nothing tells those from results that are lists.
    may_be_wrapped = all(isinstance(result, list) and len(result) == 1 for _, result in cases)

    def call(arguments: Any, result: Any) -> tuple[list[Any], list[Any]]:
        if isinstance(arguments, list):
            return arguments, [result, *(result if may_be_wrapped else [])]
        with suppress(ValueError, RecursionError):  # verl has a line of JSON for each argument
            results = [json.loads(result) if isinstance(result, str) else result]
            return [json.loads(line) for line in str(arguments).strip().splitlines()], results
        raise BrokenRow(f"the inputs of `{function}` must be lists of arguments, or have a line of JSON for each")

    return Calls(function=function, calls=[call(*each) for each in cases])
