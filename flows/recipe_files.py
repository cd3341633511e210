"""Finds the recipe that a user names: a file, or one that ships with Reprise."""

import os
from collections.abc import Sequence
from pathlib import Path

from reprise.artifacts.errors import InputError
from reprise.artifacts.recipe.load import load_recipe
from reprise.artifacts.recipe.schema import Recipe
from reprise.artifacts.store.workspace import Workspace

SHIPPED = Path(__file__).parent / "recipes"
SITE_FILE = "site.yaml"
SITE_ONLY = str(SHIPPED / "parts" / "site-only.yaml")
"""The recipe to read for the settings of the site file alone."""


def read_recipe(name: str, overrides: Sequence[str], directory: Path) -> Recipe:
    """Reads and validates a recipe file, or a shipped recipe. Relative paths in the arguments start at `directory`."""
    shipped = {file.stem: file for file in sorted(SHIPPED.glob("*.yaml"))}
    file = directory / os.path.expanduser(name)  # noqa: PTH111 (Path's raises on ~nobody)
    if not file.is_file():
        if name not in shipped:
            raise InputError(f"There is no recipe file {file}. Give a file, or a shipped recipe: {', '.join(shipped)}.")
        file = shipped[name]
    site = Workspace.named_root() / SITE_FILE
    return load_recipe(file, overrides, directory, {**shipped, "site": site if site.exists() else None})
