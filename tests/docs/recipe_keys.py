"""Writes the table of keys in docs/recipes.md, from the schema."""

import json
from pathlib import Path
from typing import Literal, get_args, get_origin

from reprise.artifacts.recipe.keys import all_keys, is_section

PAGE = Path(__file__).parents[2] / "docs/recipes.md"
HEADER = "| Key | Default | Meaning |\n|---|---|---|\n"


def choices_of(kind):
    if get_origin(kind) is Literal:
        return list(get_args(kind))
    return [choice for part in get_args(kind) for choice in choices_of(part)]


def row_of(key, field):
    default = "required" if field.is_required() else f"`{json.dumps(field.default)}`".replace('"', "")
    meaning = field.description
    if choices := choices_of(field.annotation):
        how_many = "Any" if get_origin(field.annotation) is tuple else "One"
        meaning += f" {how_many} of {', '.join(f'`{choice}`' for choice in choices)}."
    return f"| `{key}` | {default} | {meaning} |\n"


def current_page():
    rows = [row_of(key, field) for key, field in all_keys() if not is_section(field.annotation)]
    return "".join([PAGE.read_text().partition(HEADER)[0], HEADER, *rows])


if __name__ == "__main__":
    PAGE.write_text(current_page())
