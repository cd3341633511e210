"""What the rest of Reprise may know of the generators' back ends."""

import ast
from typing import get_args

from reprise.artifacts.recipe.sections.rollout import Rollout
from reprise.engines.inference.backends import GENERATORS
from tests.engine_pytest import ROOT

MAY_NAME_THEM = (
    "engines/inference/backends.py",
    *(f"engines/inference/{name}/" for name in GENERATORS),
    "engines/accelerators/",  # each has its own builds of the engines
    "artifacts/recipe/",
    "flows/importing/verl",  # these translate other projects' settings
    "flows/importing/slime",
)


def mentions(node):
    if isinstance(node, ast.Constant):
        return node.value in list(GENERATORS)
    return isinstance(node, ast.ImportFrom) and any(f".inference.{name}" in (node.module or "") for name in GENERATORS)


def test_no_code_outside_a_back_end_names_one_or_imports_from_one():
    files = [file for layer in ("artifacts", "engines", "tasks", "flows") for file in (ROOT / layer).rglob("*.py")]
    found = [
        f"{path}:{node.lineno}"
        for file in files
        if not (path := str(file.relative_to(ROOT))).startswith(MAY_NAME_THEM)
        and any(name in file.read_text() for name in GENERATORS)
        for node in ast.walk(ast.parse(file.read_text()))
        if mentions(node)
    ]
    assert found == []


def test_the_recipe_offers_exactly_the_registered_back_ends():
    assert set(get_args(Rollout.model_fields["backend"].annotation)) == set(GENERATORS)
