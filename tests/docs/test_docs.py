"""The manual against the product: it builds, its commands parse, its recipes load, and what it names exists."""

import ast
import json
import re
import shlex
import subprocess
import sys

import pytest
import yaml

from reprise.artifacts.recipe.keys import split_key, type_at
from reprise.artifacts.recipe.schema import Recipe
from reprise.flows.cli.parser import build_parser, parse_arguments
from reprise.flows.recipe_files import SHIPPED, read_recipe
from tests.docs import reference
from tests.docs.pages import PAGES, ROOT, blocks, each_page, prose

SECTIONS = "|".join(Recipe.model_fields)
FILE_OR_STAGE = re.compile(r"\.(jsonl?|parquet|log|yaml|py|csv|safetensors)$|^train\.sft$")
SOURCE = [file for package in ("artifacts", "engines", "tasks", "flows") for file in (ROOT / package).rglob("*.py")]


@pytest.fixture(autouse=True)
def _own_workspace(tmp_path, monkeypatch):
    monkeypatch.setenv("REPRISE_HOME", str(tmp_path / "workspace"))


def commands(page, program):
    lines = [words for block in blocks(page) for words in block.commands]
    return [words[words.index(program) + 1 :] for words in lines if program in words[:2] and "--help" not in words]


def anchors(page):
    titles = re.findall(r"^#+ (.+)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def require_valid(words, folder):
    arguments = parse_arguments(words)
    if arguments.command not in ("data", "init", "grade"):  # whose overrides may be those of a source
        named = getattr(arguments, "recipe", None)
        recipe = named if (SHIPPED / f"{named}.yaml").exists() else "demo"
        read_recipe(recipe, getattr(arguments, "overrides", []), folder)


def test_the_reference_is_what_the_code_gives():
    stale = [page.name for page, text in reference.pages().items() if page.read_text() != text]
    assert stale == [], "run `make docs`"


@pytest.mark.integration
def test_the_site_builds_without_a_warning(tmp_path):
    command = [sys.executable, "-m", "mkdocs", "build", "--site-dir", tmp_path / "site"]
    ended = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr
    assert "tickets.csv" in (tmp_path / "site/tutorial/index.html").read_text()


def test_the_index_lists_every_page():
    index = ROOT / "docs/index.md"
    names = [page.relative_to(index.parent) for page in PAGES[1:] if page != index]
    assert [name for name in names if f"]({name})" not in index.read_text()] == []


@each_page()
def test_commands_parse_and_their_overrides_apply(page, tmp_path):
    for words in commands(page, "reprise"):
        require_valid(words, tmp_path)
    deployments = {each["name"] for each in yaml.safe_load((ROOT / "prefect.yaml").read_text())["deployments"]}
    for words in commands(page, "prefect"):
        assert words[:2] != ["deployment", "run"] or words[2].removeprefix("reprise/") in deployments
    for words in commands(page, "make"):
        assert f"\n{words[0]}:" in (ROOT / "Makefile").read_text()


def test_the_examples_in_help_texts_parse(tmp_path):
    examples = [line for group in build_parser().groups.values() for each in group.values() for line in each.examples]
    assert examples
    for line in examples:
        words = shlex.split(line, comments=True)
        require_valid(words[1 : words.index(">") if ">" in words else None], tmp_path)


@each_page()
def test_parts_of_recipes_load(page, tmp_path):
    (folder := tmp_path / "project").mkdir()
    (tmp_path / "team.yaml").write_text("seed: 1")
    smallest = {"model": {"path": "a/b"}, "data": {"train": {"path": "a.csv"}}, "eval": {"sets": [{"path": "b.csv"}]}}
    for block in blocks(page):
        if block.title:
            (folder / block.title).write_text(block.text)
        if block.language == "yaml" and "apiVersion" not in (settings := yaml.safe_load(block.text)):
            if "extends" not in settings:
                settings |= {name: keys | settings.get(name, {}) for name, keys in smallest.items()}
            (folder / "part.yaml").write_text(json.dumps(settings))
            read_recipe("part.yaml", [], folder)


@each_page([*PAGES, ROOT / "CHANGELOG.md"])
def test_links_and_source_files_exist(page):
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose(page)):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists() and (not anchor or anchor in anchors(target)), link
    path = r"(?<![\w./])((?:benchmarks|tests|artifacts|engines|flows)/[\w/-]+(?:\.py)?|tasks/[\w/]+\.py)"
    named = [name for name in re.findall(path, prose(page)) if "NAME" not in name]
    assert [name for name in named if not (ROOT / name).exists()] == []


@each_page([page for page in PAGES if page.name != "glossary.md"])  # which names verl's keys too
def test_recipe_keys_exist(page):
    for key in re.findall(rf"`((?:{SECTIONS})(?:\.[a-z0-9_]+)+)[`:=]", prose(page)):
        if not FILE_OR_STAGE.search(key):
            type_at(split_key(key))


def test_the_glossary_names_real_keys():
    rows = [line.split("|") for line in prose(ROOT / "docs/glossary.md").splitlines() if line.startswith("|")]
    keys = [key for row in rows for key in re.findall(rf"`((?:{SECTIONS})(?:\.[a-z0-9_]+)+)[`:=]", row[1])]
    assert len(keys) > 30
    for key in keys:
        type_at(split_key(key))


def test_the_source_points_to_pages_that_exist():
    files = [*SOURCE, *SHIPPED.rglob("*.yaml"), *ROOT.glob("benchmarks/*.py")]
    named = {name for file in files for name in re.findall(r"\bdocs/[\w/-]+\.md", file.read_text())}
    assert named and [name for name in named if not (ROOT / name).exists()] == []


def test_troubleshooting_quotes_real_messages():
    table = (ROOT / "docs/how-to/troubleshoot.md").read_text().partition("## By symptom")[0]
    quoted = re.findall(r"^\| `(.+?)`", table, re.MULTILINE)
    nodes = (node for file in SOURCE for node in ast.walk(ast.parse(file.read_text())))
    texts = "\n".join(node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str))
    assert quoted and [text for text in quoted if text not in texts] == []
