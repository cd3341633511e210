"""YAML with every scalar left as text, for the schema to type. `025` and `no` thus stay as written."""

import re
from itertools import chain
from typing import Any

import yaml

from reprise.artifacts.errors import InputError

MOST_BYTES = 1_000_000
_MOST_VALUES = 20_000
_MOST_DEPTH = 32
_NULLS = {"", "~", "null", "Null", "NULL"}
_MERGE_KEY = "<<"
_NEEDS_QUOTES = re.compile(r"path: *\*|prompt_template: *\{")


class _TooLarge(Exception):
    """Its argument is the limit that was passed."""


class _TextLoader(yaml.BaseLoader):
    _composed = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self._composed += 1
        if self._composed > _MOST_VALUES:
            raise _TooLarge(f"{_MOST_VALUES:,} keys and values")
        return super().compose_node(parent, index)

    def construct_document(self, node: Any) -> Any:
        """An alias counts as all that it stands for, since whoever reads the result goes through that each time."""
        waiting, values, characters = [(node, 1)], 1, 0
        while waiting:
            each, depth = waiting.pop()
            if isinstance(each, yaml.ScalarNode):
                characters += len(each.value)
            else:
                inner = chain.from_iterable(each.value) if isinstance(each, yaml.MappingNode) else each.value
                waiting += (children := [(child, depth + 1) for child in inner])
                values += len(children)
            if depth > _MOST_DEPTH:
                raise _TooLarge(f"{_MOST_DEPTH} levels")
            if values > _MOST_VALUES:
                raise _TooLarge(f"{_MOST_VALUES:,} keys and values, with its aliases written out")
            if characters > MOST_BYTES:
                raise _TooLarge(f"{MOST_BYTES:,} characters, with its aliases written out")
        return super().construct_document(node)

    def construct_scalar(self, node: Any) -> Any:
        return None if node.style is None and node.value in _NULLS else node.value

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"`{key.value}` is given twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        mapping = super().construct_mapping(node, deep=True)
        if isinstance(mapping.get(_MERGE_KEY), dict):
            return {**mapping.pop(_MERGE_KEY), **mapping}
        return mapping


def parse_yaml(text: str, origin: str) -> Any:
    try:
        if len(text) > MOST_BYTES:
            raise _TooLarge(f"{MOST_BYTES:,} characters")
        return yaml.load(text, Loader=_TextLoader)
    except _TooLarge as limit:
        raise InputError(f"{origin} has more than {limit}, which is the limit. Make it smaller.") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = " Indent with spaces, not tabs." if "'\\t'" in str(error.problem) else " Correct the YAML there."
        if error.problem_mark and _NEEDS_QUOTES.search("".join(text.split("\n")[error.problem_mark.line :][:1])):
            hint = " Put the glob or the template in quotes."
        raise InputError(f"{origin}{line}: {error.problem}.{hint}") from None
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{origin} is not valid YAML: {str(error).splitlines()[0]}.") from None
