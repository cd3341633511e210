"""The manual's pages and their code blocks. docs/development/testing.md says how examples are marked."""

import re
import shlex
from pathlib import Path
from typing import NamedTuple

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
BLOCK = re.compile(r'^(?:<!-- (\w+)[^\n]*-->\n)?```(\w*)(?: title="(.+?)")?\n(.*?)^```', re.MULTILINE | re.DOTALL)


class Block(NamedTuple):
    mark: str
    language: str
    title: str
    text: str

    @property
    def is_code(self):
        return self.language in ("sh", "python") and not self.title

    @property
    def commands(self):
        """The words of each line of a shell block."""
        lines = self.text.replace("\\\n", " ").splitlines() if self.language == "sh" else []
        return [words for line in lines if (words := shlex.split(line, comments=True))]


def blocks(page):
    return [Block(*found) for found in BLOCK.findall(page.read_text())]


def prose(page):
    return BLOCK.sub("", page.read_text())


def each_page(pages=PAGES):
    return pytest.mark.parametrize("page", pages, ids=lambda page: str(page.relative_to(ROOT)))
