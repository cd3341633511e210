"""`reprise init` and `reprise import`: each writes a first recipe."""

import os
import re
import shlex
from argparse import Namespace
from collections import defaultdict
from pathlib import Path
from typing import Any

from reprise.artifacts.errors import InputError
from reprise.artifacts.files.atomic import replacing, write_text
from reprise.artifacts.recipe.load import OPEN, with_source_keys
from reprise.flows.cli.outcome import Outcome
from reprise.flows.recipe_files import read_recipe

_TEXT_KEYS = ("_prompt", "_template", "_column", ".labels")


def init(arguments: Namespace) -> Outcome:
    from reprise.flows.init.drafting import draft_recipe
    from reprise.tasks.checks.preflight import preflight

    file = _target(arguments.output, arguments.force)
    named = {
        "model.path": arguments.model,
        "eval.sets.0.path": arguments.eval,
        "validation.sets.0.path": arguments.validation,
    }
    overrides = [f"{key}={value}" for key, value in named.items() if value]
    draft = draft_recipe(arguments.data, [*overrides, *map(with_source_keys, arguments.overrides)], Path.cwd())
    draft.values = {key: _anchored(key, value, file) for key, value in draft.values.items()}
    text = draft.text(["Written by `reprise init`. docs/reference/recipe.md explains every key."])
    try:
        with replacing(file) as trial:  # nothing is left of a recipe that cannot run
            trial.write_text(text, encoding="utf-8")
            preflight(recipe := read_recipe(str(trial), [], Path.cwd()))
    except OSError as error:
        raise _unwritable(file, error) from None
    shown = os.path.relpath(file)
    commands = [["run"] if shown == "recipe.yaml" else ["run", shown], ["serve", recipe.registered_name]]
    following = [f"reprise {shlex.join(words)}" for words in commands]
    result = {"state": "completed", "recipe": str(file), "name": recipe.registered_name, "unmapped": []}
    return Outcome(result, "\n".join([text, f"Wrote {shown}. Next:", *(f"  {each}" for each in following)]))


def import_script(arguments: Namespace) -> Outcome:
    from reprise.flows.importing import importer

    script = Path(arguments.script)
    file = _target(arguments.output or f"{script.stem}.yaml", arguments.force)
    if file.resolve() == script.resolve():
        raise InputError(f"{file} is the script. Give another name with --output.")
    if not all(re.match(r"\w+=", each) for each in arguments.env):
        raise InputError("--env takes NAME=VALUE, as in --env MODEL_DIR=/models.")
    variables = dict(each.split("=", 1) for each in arguments.env)
    overrides = [_anchored_override(each, file) for each in arguments.overrides]
    imported = importer.import_script(script, variables, overrides, Path.cwd())
    try:
        write_text(file, imported.text)
    except OSError as error:
        raise _unwritable(file, error) from None

    flags: dict[str, list[dict[str, Any]]] = {"mapped": [], "dropped": [], "unmapped": []}
    for flag, (state, detail) in imported.flags.items():
        flags[state].append({"flag": flag, **({"to": detail.split(", ")} if state == "mapped" else {"reason": detail})})
    counts = ", ".join(f"{len(own)} {state}" for state, own in flags.items())
    lines = [f"Wrote {os.path.relpath(file)}. Of {len(imported.flags)} flags: {counts}."]
    lines += _paragraph("Dropped, since Reprise does not need them", _by_reason(flags["dropped"]))
    lines += _paragraph("Unmapped, so the recipe may behave differently", _by_reason(flags["unmapped"]))
    lines += _paragraph("Notes", imported.notes)
    lines += _paragraph("Fix", imported.problems)
    lines += _paragraph(
        f"Replace {OPEN} in the recipe, or import again with KEY=VALUE or --env NAME=VALUE",
        [f"{key}: {reason}" for key, reason in imported.open.items()],
    )
    lines += ["", f"{'After that' if imported.open else 'Next'}: reprise plan {os.path.relpath(file)}"]
    data = {
        "state": "completed",
        "recipe": str(file),
        **flags,
        "fill_in": [{"key": key, "reason": reason} for key, reason in imported.open.items()],
        "problems": imported.problems,
        "notes": imported.notes,
    }
    return Outcome(data, "\n".join(lines))


def _target(name: str, replace: bool) -> Path:
    if (file := Path(name).absolute()).is_dir():
        raise InputError(f"{file} is a folder. Give a file's name to --output.")
    if not replace and os.path.lexists(file):
        raise InputError(f"{file} exists. Give another name with --output, or add --force to replace it.")
    return file


def _unwritable(file: Path, error: OSError) -> InputError:
    return InputError(f"Cannot write {file}: {error.strerror}. Give another place with --output.")


def _anchored(key: str, value: Any, file: Path) -> Any:
    """Makes a relative path absolute if the recipe goes to another folder, since its paths start from there."""
    is_path = key.endswith((".path", "_folder")) or (".py:" in str(value) and not key.endswith(_TEXT_KEYS))
    start = re.split(r"[/:]", str(value))[0]
    is_here = is_path and (os.path.exists(start) or "*" in start)  # noqa: PTH110
    return str(Path.cwd() / value) if is_here and file.parent != Path.cwd() else value


def _anchored_override(override: str, file: Path) -> str:
    key, equals, value = override.partition("=")
    return f"{key}{equals}{_anchored(key, value, file)}"


def _by_reason(flags: list[dict[str, str]]) -> list[str]:
    grouped = defaultdict(list)
    for each in flags:
        grouped[each["reason"]].append(each["flag"])
    return [f"{' '.join(names)}: {reason}" for reason, names in grouped.items()]


def _paragraph(title: str, lines: list[str]) -> list[str]:
    return ["", f"{title}:", *(f"  {line}" for line in lines)] if lines else []
