"""Functions that a recipe names as `module:function` or `file.py:function`, and the source files that they need.

The control plane reads these files and never runs them.
"""

import ast
import importlib
import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from reprise.artifacts.errors import InputError
from reprise.artifacts.files.atomic import read_text, write_text
from reprise.artifacts.files.digests import digest_of

# The recipe keys that can name one, by section and key.
FUNCTION_KEYS = (("algorithm", "advantage"), ("algorithm", "loss"), ("reward", "name"), ("rollout", "episode"))
# In a path, this marks the folder that imports start from. Without it, that is the first one above the package.
_AFTER_ROOT = "/./"


def anchor_functions(settings: dict[str, Any], directory: Path) -> None:
    """Applies `anchor_function` in place to every function in a recipe's settings, which are not validated yet."""
    reward = settings.get("reward")
    parts = reward.get("parts") if isinstance(reward, dict) else None
    places = [(settings.get(section), key) for section, key in FUNCTION_KEYS]
    for holder, key in places + [(part, "name") for part in (parts if isinstance(parts, list) else [])]:
        if isinstance(holder, dict) and isinstance(holder.get(key), str):
            holder[key] = anchor_function(holder[key], directory)


def anchor_function(reference: str, directory: Path) -> str:
    """A module that lies in `directory` becomes an absolute file. Any other is one that the engines have installed."""
    place, _, name = reference.rpartition(":")
    if place.endswith(".py"):
        file = directory.absolute() / os.path.expanduser(place)  # noqa: PTH111 (Path's raises on ~nobody)
        return reference if place.startswith("/") else f"{file}:{name}"
    return (_is_dotted_name(place) and _in_root(directory.absolute(), place, name)) or reference


def _in_root(root: Path, module: str, name: str) -> str | None:
    file = _module_file(root, module.split("."))
    return f"{root}{_AFTER_ROOT}{file.relative_to(root)}:{name}" if file else None


def _is_dotted_name(text: str) -> bool:
    return all(part.isidentifier() for part in text.split("."))


def _module_file(root: Path, parts: list[str]) -> Path | None:
    candidates = [root.joinpath(*parts, "__init__.py"), root.joinpath(*parts[:-1], f"{parts[-1]}.py")]
    return next((file for file in candidates if file.is_file()), None)


@dataclass(frozen=True)
class UserFunction:
    module: str
    name: str
    root: Path | None
    """The folder that the module is imported from, or None if it is installed."""
    sources: dict[str, str]
    """The text of the module, and of every module under the root that it imports, however indirectly."""

    @classmethod
    def parse(cls, reference: str) -> "UserFunction":
        place, _, name = reference.rpartition(":")
        root = None
        if place.endswith(".py"):
            file = Path(os.path.normpath(place))
            if not file.is_file():
                raise InputError(f"Cannot find {file}, which should hold the function `{name}`. Check the path.")
            if "." in file.stem:
                raise InputError(f"Python cannot import {file}. Rename it to have no dot before `.py`.")
            root = next(folder for folder in file.parents if not (folder / "__init__.py").is_file())
            if _AFTER_ROOT in place:
                root = Path(os.path.normpath(place.rpartition(_AFTER_ROOT)[0]))
            place = ".".join(file.relative_to(root).with_suffix("").parts).removesuffix(".__init__")
        if not name.isidentifier() or not (root or _is_dotted_name(place)):
            raise InputError(f"`{reference}` names no function. Write `module:function` or `file.py:function`.")
        return cls(place, name, root, _sources(root, place) if root else {})

    @property
    def identity(self) -> str:
        """Changes with the source, and not with the folder that it lies in."""
        name = f"{self.module}:{self.name}"
        return f"{name} ({digest_of(sorted(self.sources.items()))[:12]})" if self.root else name

    def copy_to(self, folder: Path) -> str:
        """Gives the reference to the copy, which later edits do not reach."""
        for name, text in self.sources.items():
            write_text(folder / name, text)
        return (self.root and _in_root(folder, self.module, self.name)) or f"{self.module}:{self.name}"

    def load(self) -> Callable[..., Any]:
        if self.root and str(self.root) not in sys.path:
            sys.dont_write_bytecode = True  # the copy is among the stage's outputs, and must stay as it is
            sys.path.insert(0, str(self.root))
        for source in self.sources:
            name = source.removesuffix(".py").replace("/", ".").removesuffix(".__init__")
            if name in sys.modules and getattr(sys.modules[name], "__file__", None) != f"{self.root}/{source}":
                raise InputError(f"There is a module called `{name}` already. Rename your {source}.")
        module = importlib.import_module(self.module)
        if not callable(function := getattr(module, self.name, None)):
            raise InputError(f"The module `{self.module}` has no function `{self.name}`. Check the name.")
        return function


def _sources(root: Path, module: str) -> dict[str, str]:
    sources: dict[str, str] = {}
    wanted = [module.split(".")]
    while wanted:
        parts = wanted.pop()
        if len(parts) > 1:
            wanted.append(parts[:-1])
        file = _module_file(root, parts)
        if file and (name := file.relative_to(root).as_posix()) not in sources:
            sources[name] = read_text(file)
            wanted += _imports(sources[name], file, package=name.split("/")[:-1])
    return sources


def _imports(source: str, file: Path, package: list[str]) -> Iterator[list[str]]:
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError) as error:
        line = getattr(error, "lineno", None) or 1
        raise InputError(f"{file}, line {line}: this is not valid Python ({error.args[0]}). Fix it.") from None
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            start = package[: len(package) + 1 - node.level] if node.level else []
            module = node.module.split(".") if node.module else []
            yield from ([*start, *module, alias.name] for alias in node.names)
