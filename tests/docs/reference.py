"""Writes the manual's reference pages from the code: recipe keys, commands and the Python API. `make docs` runs it."""

import ast
import json
from itertools import groupby, pairwise
from pathlib import Path
from typing import Literal, get_args, get_origin

from reprise.artifacts.recipe.keys import all_keys, description_of, is_section, one_or_several
from reprise.artifacts.recipe.sections.data import Source
from reprise.engines.rewards.registry import descriptions
from reprise.flows.cli.parser import build_parser

ROOT = Path(__file__).parents[2]
NOTICE = "<!-- `make docs` writes this page from the code. Do not edit it. -->\n"
# The Python names that keep working in later releases, by purpose and module.
PUBLIC = {
    "Recipes and errors": {
        "flows.recipe_files": ["read_recipe"],
        "artifacts.recipe.schema": ["Recipe"],
        "artifacts.errors": ["RepriseError", "InputError"],
    },
    "Prefect flows": {
        "flows.pipeline": ["pipeline", "rerun"],
        "flows.single_stages": ["image", "convert", "evaluate"],
        "flows.parity": ["parity"],
    },
    "Episodes, advantages and losses": {
        "engines.rl.episodes": ["Episode"],
        "engines.rl.advantages": ["Outcomes"],
        "engines.rl.losses": ["Tokens"],
        "engines.rl.methods": ["Method"],
    },
    "Accelerators": {
        "engines.accelerators.base": ["Accelerator", "AttentionKernel", "Sequences"],
        "engines.accelerators.devices": ["Device", "DeviceModel"],
        "engines.accelerators.megatron_settings": ["RawSetting"],
    },
}
# Of other classes, the fields are public and the methods are not.
PUBLIC_MEMBERS = {
    "Accelerator": lambda name: True,
    "Episode": lambda name: name in ("generate", "add"),
    "Recipe": lambda name: name == "steps_for",
}
RECIPE_INTRODUCTION = """# Recipe keys

Every key of a recipe, with its default. [Write a recipe](../how-to/recipes.md) explains files and overrides.
Set a key in YAML, or on the command line with dots:

```sh
reprise plan demo rollout.prompts=4 train.optimizer.learning_rate=1e-5
```

In a key, `0` stands for any place in a list.
"""
COMMANDS_INTRODUCTION = """# Commands

Every command with its arguments, as `--help` shows them:

```sh
reprise run --help
```

With `--json`, a command prints its result as [one JSON object](../how-to/operate.md#exit-codes-and-json).
"""
PYTHON_INTRODUCTION = """# Python API

The Python names that keep working in later releases. Import no others: the rest of the package changes freely.

```python
from pathlib import Path

from reprise.flows.recipe_files import read_recipe

recipe = read_recipe("demo", ["rollout.prompts=4"], Path.cwd())
print(recipe.model.path, recipe.rollout.prompts)
```

Commands with their flags, exit codes and JSON fields keep working too. So do recipe keys, the deployments' parameters,
the `REPRISE_` variables that this manual names, and the [stored formats](stored-formats.md).
"""


def pages():
    written = {"recipe": recipe_page(), "cli": commands_page(), "python": python_page()}
    return {ROOT / f"docs/reference/{name}.md": NOTICE + "\n".join(parts) for name, parts in written.items()}


def table(header, rows):
    cells = [[" ".join(cell.replace("|", "\\|").split()) for cell in row] for row in rows]
    return "".join(f"| {' | '.join(row)} |\n" for row in [header, ["---"] * len(header), *cells])


def recipe_page():
    yield RECIPE_INTRODUCTION
    header, fields = ["Key", "Default", "Meaning"], dict(all_keys())
    sources = [key for key, field in fields.items() if is_source(field.annotation)]
    of_sources = {f"{source}{item}.{name}" for source in sources for item in ("", ".0") for name in Source.model_fields}
    keys = [key for key in fields if key not in of_sources]
    sections = {key.partition(".")[0] for key in keys if "." in key}
    yield "## Top level\n"
    yield table(header, [key_row(key, fields[key]) for key in keys if "." not in key and key not in sections])
    for section, own in groupby((key for key in keys if "." in key), key=lambda key: key.partition(".")[0]):
        yield f"## {section}\n\n{description_of(section)}\n"
        yield table(header, [key_row(key, fields[key]) for key in own])
        if section == "reward":
            yield table(["Built-in reward", "Score"], [[f"`{name}`", text] for name, text in descriptions().items()])
    yield f"## Data sources\n\nEach source of {listed(sources)} takes these keys too.\n"
    rows = {name: key_row(f"data.train.{name}", field) for name, field in Source.model_fields.items()}
    yield table(header, [[f"`{name}`", *row[1:]] for name, row in rows.items()])


def is_source(kind):
    kind = one_or_several(kind) or (get_args(kind)[0] if get_origin(kind) is tuple else kind)
    return is_section(kind) and issubclass(kind, Source)


def key_row(key, field):
    meaning = description_of(key)
    if is_source(field.annotation):
        meaning += " See [data sources](#data-sources)."
    if choices := choices_of(field.annotation):
        meaning += f" {'Any' if get_origin(field.annotation) is tuple else 'One'} of {listed(choices)}."
    if is_section(one_or_several(field.annotation) or field.annotation):
        return [f"**`{key}`**", "required" * field.is_required(), meaning]
    default = "required" if field.is_required() else f"`{json.dumps(field.default)}`".replace('"', "")
    return [f"`{key}`", default.replace("``", '`""`'), meaning]


def choices_of(kind):
    if get_origin(kind) is Literal:
        return list(get_args(kind))
    return [choice for part in get_args(kind) for choice in choices_of(part)]


def listed(names):
    return ", ".join(f"`{name}`" for name in names)


def commands_page():
    yield COMMANDS_INTRODUCTION
    for title, commands in build_parser().groups.items():
        yield f"## {title[0].upper()}{title[1:]}\n"
        for name, command in commands.items():
            examples = "\n".join(command.examples)
            yield f"### reprise {name}\n\n{command.description}\n\n```text\n{examples}\n```\n"
            if actions := [each for each in command._actions if each.dest not in ("help", "json")]:
                yield table(["Argument", "Meaning"], [[f"`{spelling(each)}`", each.help] for each in actions])
            yield f"{command.exit_codes}\n"


def spelling(action):
    value = action.metavar or (f"{{{','.join(action.choices)}}}" if action.choices else action.dest.upper())
    if action.option_strings:
        return ", ".join(action.option_strings) + ("" if action.nargs == 0 else f" {value}")
    return {"?": f"[{value}]", "*": f"[{value} ...]"}.get(action.nargs, value)


def python_page():
    """From the source, since some of these modules import torch."""
    yield PYTHON_INTRODUCTION
    for purpose, modules in PUBLIC.items():
        yield f"## {purpose}\n"
        for module, names in modules.items():
            defined = definitions(ast.parse((ROOT / f"{module.replace('.', '/')}.py").read_text()))
            for name in names:
                node, text = defined[name]
                yield f"### {name}\n\n```text\nfrom reprise.{module} import {name}\n```\n"
                if not isinstance(node, ast.ClassDef):
                    yield f"`{signature(node)}`\n"
                yield prose(text)
                if isinstance(node, ast.ClassDef) and (rows := member_rows(node)):
                    yield table(["Member", "Meaning"], rows)


def definitions(parent):
    """The public names of a module or a class, each with its node and its docstring."""
    found = {}
    for node, after in pairwise([*parent.body, None]):
        if isinstance(node, ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef):
            found[node.name] = node, ast.get_docstring(node) or ""
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            name = ast.unparse(node.targets[0] if isinstance(node, ast.Assign) else node.target)
            found[name] = node, after.value.value if isinstance(after, ast.Expr) else ""
    return {name: each for name, each in found.items() if not name.startswith("_")}


def member_rows(node):
    members, is_listed = definitions(node).items(), PUBLIC_MEMBERS.get(node.name)
    shown = [each for name, each in members if (is_listed(name) if is_listed else isinstance(each[0], ast.AnnAssign))]
    return [[f"`{signature(member)}`".replace(" | ", " or "), text] for member, text in shown]


def signature(node):
    if isinstance(node, ast.Assign | ast.AnnAssign):
        return ast.unparse(node)
    arguments = ast.unparse(node.args).removeprefix("self").removeprefix(", ")
    awaited = "await " if isinstance(node, ast.AsyncFunctionDef) else ""
    return f"{awaited}{node.name}({arguments}) -> {ast.unparse(node.returns)}"


def prose(docstring):
    """A flow's `Args:`, which Prefect shows in its forms, become a list."""
    text, _, arguments = docstring.partition("Args:\n")
    items = [line.strip() if line.startswith(" " * 8) else f"\n- `{line.strip()}" for line in arguments.splitlines()]
    listing = "".join(item.replace(":", "`:", 1) if item[0] == "\n" else f" {item}" for item in items)
    return f"{text.strip()}\n{listing}\n" if listing else f"{text.strip()}\n"


if __name__ == "__main__":
    for page, text in pages().items():
        page.write_text(text)
