"""The manual against the product: its commands parse, its recipes load, and what it names exists."""

import ast
import json
import re
import shlex
from argparse import Namespace
from functools import cache
from pathlib import Path

import pytest
import yaml

from reprise.artifacts.recipe.keys import split_key, type_at
from reprise.artifacts.recipe.schema import Recipe
from reprise.flows import cli
from reprise.flows.cli.grade import grade
from reprise.flows.recipe_files import SHIPPED, read_recipe
from tests.docs import recipe_keys
from tests.files import write_rows

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)
SECTIONS = "|".join(Recipe.model_fields)
FILE_NAME = re.compile(r"\.(jsonl?|parquet|log|yaml|py|csv|safetensors)$")
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


@pytest.fixture(autouse=True)
def _own_workspace(tmp_path, monkeypatch):
    monkeypatch.setenv("REPRISE_HOME", str(tmp_path / "workspace"))


def blocks(page, *languages):
    return [text for language, text in BLOCK.findall(page.read_text()) if language in languages]


def prose(page):
    return BLOCK.sub("", page.read_text())


def commands(page, program):
    lines = [line for block in blocks(page, "sh", "bash") for line in block.replace("\\\n", " ").splitlines()]
    words = [shlex.split(line, comments=True) for line in lines]
    return [each[each.index(program) + 1 :] for each in words if program in each[:2]]


def anchors(page):
    titles = re.findall(r"^#+ (.+)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@cache
def messages():
    files = [file for package in ("artifacts", "engines", "tasks", "flows") for file in (ROOT / package).rglob("*.py")]
    nodes = [node for file in files for node in ast.walk(ast.parse(file.read_text()))]
    return "\n".join(node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str))


def test_the_table_of_keys_is_the_schemas():
    assert recipe_keys.PAGE.read_text() == recipe_keys.current_page(), "run `make docs`"


def test_the_readme_lists_every_page_and_operations_every_command():
    assert [page.name for page in PAGES[1:] if f"](docs/{page.name})" not in PAGES[0].read_text()] == []
    names = re.findall(r"^    (\w+)  ", cli._parser().format_help(), re.MULTILINE)
    listed = re.findall(r"^\| `reprise (\w+)", (ROOT / "docs/operations.md").read_text(), re.MULTILINE)
    assert sorted(listed) == sorted(names)


@each_page
def test_commands_parse_and_their_overrides_apply(page, tmp_path):
    for words in commands(page, "reprise"):
        arguments = cli._parse(words)
        if arguments.command not in ("data", "init"):  # whose overrides may be those of a source
            named = getattr(arguments, "recipe", None)
            recipe = named if (SHIPPED / f"{named}.yaml").exists() else "demo"
            read_recipe(recipe, getattr(arguments, "overrides", []), tmp_path)
    deployments = {each["name"] for each in yaml.safe_load((ROOT / "prefect.yaml").read_text())["deployments"]}
    for words in commands(page, "prefect"):
        assert words[:2] != ["deployment", "run"] or words[2].removeprefix("reprise/") in deployments
    for words in commands(page, "make"):
        assert f"\n{words[0]}:" in (ROOT / "Makefile").read_text()


@each_page
def test_recipes_load(page, tmp_path):
    (folder := tmp_path / "project").mkdir()
    (tmp_path / "team.yaml").write_text("seed: 1")
    smallest = {"model": {"path": "a/b"}, "data": {"train": {"path": "a.csv"}}, "eval": {"sets": [{"path": "b.csv"}]}}
    for settings in map(yaml.safe_load, blocks(page, "yaml")):
        if "apiVersion" not in settings:
            (folder / "recipe.yaml").write_text(json.dumps(smallest | settings))
            read_recipe("recipe.yaml", [], folder)


@each_page
def test_keys_links_and_files_exist(page):
    for key in re.findall(rf"`((?:{SECTIONS})(?:\.[a-z0-9_]+)+)[`:=]", prose(page)):
        if not FILE_NAME.search(key):
            type_at(split_key(key))
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose(page)):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists() and (not anchor or anchor in anchors(target)), link
    named = re.findall(r"(?<![\w./])((?:benchmarks|tests|engines|flows)/[\w/-]+(?:\.py)?)", page.read_text())
    assert [name for name in named if not (ROOT / name).exists()] == []


def test_the_example_of_a_reward_grades(tmp_path):
    (example,) = blocks(ROOT / "docs/rewards.md", "python")
    (tmp_path / "mine.py").write_text(example)
    file = write_rows(tmp_path / "a.jsonl", [{"response": "It is 42.", "answer": "42"}])
    outcome = grade(Namespace(file=str(file), reward=f"{tmp_path}/mine.py:score", recipe=None, overrides=[]))
    assert (outcome.data["scores"], outcome.data["correct"]) == (pytest.approx([0.991]), 1)


def test_troubleshooting_quotes_real_messages():
    table = (ROOT / "docs/troubleshooting.md").read_text().partition("## By sign")[0]
    quoted = re.findall(r"^\| `(.+?)`", table, re.MULTILINE)
    assert quoted and [text for text in quoted if text not in messages()] == []


def test_the_public_names_are_defined_where_the_docs_say():
    """From the source, since some of them need torch."""
    rows = re.findall(r"^\| `reprise\.([\w.]+)` \| (.+?) \|", (ROOT / "docs/extending.md").read_text(), re.MULTILINE)
    assert rows
    for module, names in rows:
        source = (ROOT / f"{module.replace('.', '/')}.py").read_text()
        defined = re.findall(r"^(?:class |def )?(\w+)", source, re.MULTILINE)
        assert set(re.findall(r"\w+", names)) <= set(defined), module
