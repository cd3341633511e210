"""Collects the commands that a script would run. It starts no process, writes nothing, and reads no environment."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import takewhile
from pathlib import Path

from reprise.artifacts.errors import InputError
from reprise.artifacts.files.atomic import read_text
from reprise.flows.importing.shell.expansion import OverBudget, Variables, split_words
from reprise.flows.importing.shell.gaps import (
    as_tested,
    first_gap,
    origins,
    secrets_in,
    unknown,
    without_gaps,
)
from reprise.flows.importing.shell.statements import Jump, Statements, Truth, holds

_MOST_FILE_BYTES = 1_000_000
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(\[.*?\])?(\+?)=(.*)", re.DOTALL)
_NAME = re.compile(r"[A-Za-z_]\w*")
_SMALL_COUNT = re.compile(r"[1-9][0-9]{0,3}")
_STRAY_FLAG = re.compile(r"--\w|\+*\w+\.[\w.]+=")


@dataclass(frozen=True)
class Command:
    words: list[str]
    place: str
    variables: Variables


class Reader(Statements):
    def __init__(self, given: Mapping[str, str], directory: Path) -> None:
        """`given` is the script's environment. It also stands in for a value that cannot be known."""
        super().__init__({"HOME": ["~"], "PWD": [str(directory)]})
        self.commands: list[Command] = []
        self.notes: list[str] = []
        self.secrets: set[str] = set()
        self._given, self._printed = given, list[str]()
        for name, value in given.items():
            self.set_variable(name, [value])

    def read(self, script: Path) -> None:
        try:
            self.in_subshell(partial(self._source, script.absolute(), [], is_own_process=True))
        except RecursionError:
            raise InputError(f"{script} calls itself, or nests too deep to follow.") from None

    def set_variable(self, name: str, values: list[str]) -> None:
        self.budget.spend(len(values) + sum(map(len, values)) // 20)
        is_replaced = name in self._given and len(values) == 1 and first_gap(*values)
        self.variables[name] = [self._given[name]] if is_replaced else values
        self.secrets |= secrets_in({name: values})

    def assign(self, written: str) -> None:
        if not (found := _ASSIGNMENT.fullmatch(written)):
            return
        name, index, appends, value = found.groups()
        old = self.variables.get(name, [])
        if value.startswith("("):
            return self.set_variable(name, [*(old if appends else []), *self.expand.words(value[1:-1])])
        text, position = self.expand.text(value), self.expand.number(index[1:-1]) if index else "0"
        if (causes := origins(as_tested(text))) and not without_gaps(text):
            text = unknown(f"${name}, from {causes[0].rpartition(', from ')[2]}")
        if first_gap(position):
            return self.set_variable(name, [position])
        before, after = old[: int(position)], old[int(position) :]
        return self.set_variable(name, [*before, "".join(after[:1] if appends else []) + text, *after[1:]])

    def output_of(self, script: str) -> str:
        """Known only where the script does no more than count or work on paths, as when it finds its own folder."""
        outer, line, self._printed = self._printed, self.line, []
        try:
            self.in_subshell(partial(self.follow, script, line))
        except OverBudget:
            raise
        except InputError:
            self._printed.append(unknown("a command"))
        printed, self._printed, self.line = "\n".join(self._printed), outer, line
        is_filtered = re.search(r"(?<!\|)\|(?!\|)", script)
        program = re.match(r"\s*([\w.-]*)", script)
        return unknown(f"$({program and program[1]} ...)") if first_gap(printed) or is_filtered else printed

    def command(self, written: str) -> Truth:
        self.budget.spend(len(written))
        words, rest = split_words(written, one_line=True)
        line, assignments = self.line, list(takewhile(bool, map(_ASSIGNMENT.fullmatch, words)))
        expanded = self.expand.words(" ".join(words[len(assignments) :]))
        # Before a command, they hold for it alone.
        outer = {each[1]: self.variables.get(each[1], []) for each in assignments if each and expanded}
        for assignment in words[: len(assignments)]:
            self.assign(assignment)
        truth = self._call(expanded)
        self.variables.update(outer)
        # After a last `\` and an empty line, the grammar reads on.
        return self.follow(rest, line + written.count("\n") - rest.count("\n")) if rest.strip() else truth

    def _call(self, words: Sequence[str]) -> Truth:
        match words:
            case [name, *arguments] if name in self.functions:
                return self._with_arguments(arguments, partial(self.run, self.functions[name]))
            case [] | ["true" | ":" | "set", *_]:
                return True
            case ["false", *_]:
                return False
            case ["test", *arguments]:
                return holds(arguments, with_patterns=False)
            case ["exit", *_] if not self.open_conditions:
                self.notes.append(
                    f"{self.place}: with these variables, the script would exit here. The rest was read anyway."
                )
            case ["exit" | "return" | "break" | "continue" as word, *_]:
                raise Jump(word)
            case ["exec" | "nohup" | "time", *arguments]:
                return self._call(arguments)
            case ["shift", *count]:
                self.variables["@"] = self.variables["@"][int(count[0]) if count and count[0].isdecimal() else 1 :]
            case ["read" | "mapfile" | "readarray" | "getopts" | "let", *arguments] | ["printf", "-v", *arguments]:
                for name in {found[0] for found in map(_NAME.match, arguments) if found}:
                    self.set_variable(name, [unknown(f"${name}, from `{words[0]}`")])
            case ["eval", *arguments]:
                return self.follow(" ".join(arguments), self.line)
            case ["bash" | "sh", "-c", script, *_]:
                return self.in_subshell(partial(self.follow, script, self.line))
            case ["source" | ".", file, *arguments]:
                return self._include(file, arguments, is_own_process=False)
            case ["bash" | "sh", file, *arguments] if file.endswith(".sh"):
                return self.in_subshell(partial(self._include, file, arguments, is_own_process=True))
            case ["cd" | "pwd" | "dirname" | "basename" | "realpath" | "readlink" | "echo" as name, *arguments]:
                return self._on_paths(name, [each for each in arguments if not re.fullmatch(r"--|-[a-zA-Z]", each)])
            case ["seq", *numbers] if 0 < len(numbers) < 4 and all(map(_SMALL_COUNT.fullmatch, numbers)):
                first, step = map(int, [*numbers[:-1], "1", "1"][:2])
                self.budget.spend(int(numbers[-1]))
                self._printed += map(str, range(first, int(numbers[-1]) + 1, step))
            case [name, *_] if _STRAY_FLAG.match(name):
                self.notes.append(f"{self.place}: bash takes this line for a new command, so it was left out.")
            case _:
                self.commands.append(Command(list(words), self.place, dict(self.variables)))
                self._printed.append(unknown("a command"))
        return None

    def _on_paths(self, name: str, arguments: list[str]) -> Truth:
        first = arguments[0] if arguments else ""
        whole = first_gap(first) or self._path(first)
        if name == "cd":
            self.variables["PWD"] = [whole]
        else:
            printed = {
                "echo": " ".join(arguments),
                "dirname": first_gap(first) or str(Path(first).parent),
                "basename": first_gap(first) or Path(first).name.removesuffix("".join(arguments[1:])),
            }
            self._printed.append(unknown("a condition") if self.open_conditions else printed.get(name, whole))
        return True

    def _path(self, name: str) -> str:
        return name if name.startswith("~") else os.path.normpath(Path(self.expand.text("$PWD"), name))

    def _include(self, name: str, arguments: Sequence[str], is_own_process: bool) -> Truth:
        path = os.path.expanduser(self._path(name))  # noqa: PTH111 (Path's raises on ~nobody)
        if first_gap(path) or not os.path.isfile(path):  # noqa: PTH113 (Path's may raise)
            shown = without_gaps(name, "...")
            self.notes.append(f"{self.place}: {shown} is not here, so whatever it sets is missing.")
            return None
        try:
            return self._source(Path(path), arguments, is_own_process)
        except OverBudget:
            raise
        except InputError as error:  # a vendor's set-up script must not hold up the import
            self.notes.append(f"{error} The rest of that file was left out.")
            return None

    def _source(self, file: Path, arguments: Sequence[str], is_own_process: bool) -> Truth:
        if file.is_file() and (size := file.stat().st_size) > _MOST_FILE_BYTES:
            raise InputError(f"{file} has {size:,} bytes, and a script may have {_MOST_FILE_BYTES:,}.")
        script, outer = read_text(file), (self.file, self.variables.get("BASH_SOURCE", []))
        self.file, self.variables["BASH_SOURCE"] = file.name, [str(file)]
        if is_own_process:
            self.variables["0"] = [str(file)]
        try:
            inherited = [] if is_own_process else self.variables["@"]
            return self._with_arguments(arguments or inherited, partial(self.follow, script))
        finally:
            self.file, self.variables["BASH_SOURCE"] = outer

    def _with_arguments(self, arguments: Sequence[str], work: "partial[Truth]") -> Truth:
        outer, self.variables["@"] = self.variables.get("@", []), list(arguments)
        try:
            return work()
        except Jump as jump:
            if jump.args[0] != "return":
                raise
            return None
        finally:
            self.variables["@"] = outer
