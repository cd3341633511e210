"""Which files a source means: a file, a folder, a glob, or a data set on the hub."""

from pathlib import Path
from typing import Any, NamedTuple

import yaml

from reprise.artifacts.data.folders import matching, once_each
from reprise.artifacts.data.hub import HubDataset
from reprise.artifacts.data.splits import choose_files, data_files
from reprise.artifacts.errors import InputError
from reprise.artifacts.files import read_text, require_utf8_name
from reprise.artifacts.recipe.data import HUB_PREFIX, WILDCARD, Source, format_of

_FORMATS = ".parquet, .jsonl, .json, .csv or .tsv, with or without .gz"
_MOST_CARD_CHARACTERS = 2 << 20


class _CardLoader(yaml.SafeLoader):
    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        """Merge keys copy what aliases share, and a few lines of them can fill the memory."""


class Found(NamedTuple):
    folder: Path
    files: list[Path]
    """All under the folder, in the order of their names."""
    notes: list[str]


def locate_files(source: Source) -> Found:
    path = Path(source.path)
    if source.path.startswith(HUB_PREFIX):
        dataset = HubDataset(source.path.removeprefix(HUB_PREFIX), source.revision)
        names, _ = choose_files(_require_some(dataset.files, source), dataset.card, source)
        folder = dataset.download(names)
        return Found(folder, [folder / name for name in names], [])
    if path.is_file():
        if not format_of(path.name):
            raise InputError(f"Cannot read {path}: the name must end in {_FORMATS}. Save it as one of those.")
        return Found(path.parent, [path], [])
    if path.is_dir():
        names, notes = choose_files(_require_some(matching(path, "**/*"), source), _card(path), source)
        return _found(path, names, notes)
    if not WILDCARD.search(source.path):
        raise InputError(f"The data file {path} does not exist. Give the path of a file or a folder, or a glob.")
    if source.config or source.split:
        raise InputError(f"{path} is a glob, which chooses its files itself. Remove `config` and `split`.")
    folder = Path(folder_of(source.path))
    return _found(folder, _require_some(matching(folder, str(path.relative_to(folder))), source), [])


def folder_of(path: str) -> str:
    """Of a glob, the start that exists as it is written, even if it has brackets. Of any other path, itself."""
    if not WILDCARD.search(path):
        return path
    return str(next(each for each in (Path(path), *Path(path).parents) if each.is_dir()))


def _found(folder: Path, names: list[str], notes: list[str]) -> Found:
    return Found(folder, [folder / name for name in once_each(folder, names)], notes)


def _require_some(names: list[str], source: Source) -> list[str]:
    if found := data_files(names):
        for name in found:
            require_utf8_name(Path(folder_of(source.path), name))
        return found
    raise InputError(f"{source.path} has no data file. Check the path: a file's name must end in {_FORMATS}.")


def _card(folder: Path) -> dict[str, Any]:
    """A clone of a hub data set says in its README which files are what."""
    readme = folder / "README.md"
    before, _, rest = (read_text(readme) if readme.is_file() else "").partition("---\n")
    front = "" if before.strip() else rest.partition("\n---")[0]
    if len(front) > _MOST_CARD_CHARACTERS:
        raise InputError(f"The YAML at the top of {readme} is beyond the limit of 2 MiB. Give a glob.")
    try:
        card = yaml.load(front, _CardLoader)
    except (yaml.YAMLError, RecursionError, ValueError):
        raise InputError(f"The YAML at the top of {readme} is not valid. Mend it, or give a glob.") from None
    return card if isinstance(card, dict) else {}
