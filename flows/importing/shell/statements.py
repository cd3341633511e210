"""Walks a script's statements. Where a condition cannot be decided, it takes each branch and keeps what they share."""

import operator
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from fnmatch import fnmatchcase
from functools import partial

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

from reprise.artifacts.errors import InputError
from reprise.flows.importing.shell.expansion import Budget, Expander, Variables, split_words
from reprise.flows.importing.shell.gaps import as_tested, either, first_gap, origins, unknown, without_gaps

Truth = bool | None
"""The result of a condition. None if only the machine where the script runs could tell."""

_BASH = Language(tree_sitter_bash.language())
_OF_NUMBERS = {f"-{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_OF_FILES = {"-e": os.path.exists, "-f": os.path.isfile, "-d": os.path.isdir, "-r": os.path.exists}


class Jump(Exception):
    """`exit`, `return`, `break` or `continue`, which is its argument."""


def _text_of(node: Node | None) -> str:
    return (node.text or b"").decode() if node else ""


class Statements(ABC):
    """The control flow of bash. A subclass handles commands and assignments."""

    def __init__(self, variables: Variables) -> None:
        self.variables = variables
        self.budget = Budget()
        self.expand = Expander(variables, self.output_of, self.budget)
        self.functions: dict[str, Node] = {}
        self.file, self.line = "", 0
        self.open_conditions = 0
        self._tested: list[str] = []

    @abstractmethod
    def output_of(self, script: str) -> str: ...

    @abstractmethod
    def command(self, written: str) -> Truth: ...

    @abstractmethod
    def assign(self, written: str) -> None: ...

    @abstractmethod
    def set_variable(self, name: str, values: list[str]) -> None: ...

    @property
    def place(self) -> str:
        return f"{self.file}, line {self.line}"

    def follow(self, script: str, first_line: int = 1) -> Truth:
        self.budget.spend(first_line // 20 + len(script))
        # The grammar takes `$(((` for a command in brackets.
        source = "\n" * (first_line - 1) + script.replace("$(((", "$(( (") + "\n"
        return self.run(Parser(_BASH).parse(source.encode()).root_node)

    def run(self, node: Node) -> Truth:
        self.line = node.start_point[0] + 1
        self.budget.begin_statement(self.place)
        # Many statements copy the variables, which is far quicker than reading as many characters.
        self.budget.spend(len(self.variables) // 20 + (node.end_byte - node.start_byte) // 20 + node.child_count)
        if node.type == "ERROR" or any(child.is_missing for child in node.children):
            raise InputError(f"{self.place}: this cannot be read as bash. Look for a quote or bracket left open.")
        written, children = _text_of(node), [each for each in node.named_children if each.type != "comment"]
        match node.type:
            case "command":
                return self.command(written)
            case "variable_assignment":
                self.assign(written)
                return True
            case "unset_command":
                for name in self.expand.words(written)[1:]:
                    self.variables.pop(name, None)
                return True
            case "function_definition":
                self.functions[_text_of(children[0])] = children[1]
                return True
            case "test_command" | "compound_statement" if written.startswith(("[", "((")):
                return self._test(written)
            case "negated_command":
                return _negated(self._all(children))
            case "list":
                return self._joined(children[0], children[-1], any(each.type == "&&" for each in node.children))
            case "if_statement":
                return self._if(node)
            case "case_statement":
                return self._case(self.expand.text(_text_of(children[0])), children[1:])
            case "for_statement" | "while_statement" | "c_style_for_statement":
                return self._loop(node, children[-1])
            case "subshell":
                return self.in_subshell(partial(self._all, children))
            case "pipeline":
                for child in children:
                    self.in_subshell(partial(self.run, child))
                return None
            case "redirected_statement":
                return self.run(children[0])
            case "program" | "compound_statement" | "do_group" | "variable_assignments" | "declaration_command":
                return self._all(children)
        return None

    def in_subshell(self, work: Callable[[], Truth]) -> Truth:
        before = dict(self.variables)
        try:
            return work()
        except Jump:
            return None
        finally:
            self._restore(before)

    def _restore(self, variables: Variables) -> None:
        self.variables.clear()
        self.variables.update(variables)

    def _all(self, nodes: Sequence[Node]) -> Truth:
        return [True, *(self.run(node) for node in nodes if node.is_named and node.type != "comment")][-1]

    def _test(self, written: str) -> Truth:
        if written.startswith("(("):
            if changed := re.match(r"[(\s+-]*(\w+)\s*(\+\+|--|[-+*/]?=(?!=))", written):
                self.variables[changed[1]] = [unknown(f"${changed[1]}, from arithmetic in line {self.line}")]
            number = self.expand.number(written)
            return None if first_gap(number) else number != "0"
        words = [self.expand.text(word) for word in split_words(written.strip("[]"))[0]]
        self._tested += words
        return holds(words, with_patterns=written.startswith("[["))

    def _joined(self, left: Node, right: Node, is_and: bool) -> Truth:
        first = self.run(left)
        second = self._choose(first if is_and else _negated(first), partial(self.run, right), lambda: not is_and)
        return _negated(_any_holds([_negated(first), _negated(second)])) if is_and else _any_holds([first, second])

    def _if(self, clause: Node, later: Sequence[Node] = ()) -> Truth:
        own = [each for each in clause.children if each.type not in ("elif_clause", "else_clause")]
        later = later or [each for each in clause.children if each not in own]
        if clause.type == "else_clause":
            return self._all(own)
        self._tested = []
        then = next((index for index, each in enumerate(own) if each.type == "then"), 0)
        otherwise = partial(self._if, later[0], later[1:]) if later else lambda: True
        return self._choose(self._all(own[:then]), partial(self._all, own[then:]), otherwise)

    def _case(self, value: str, items: Sequence[Node]) -> Truth:
        if not items:
            return True
        patterns, self._tested = items[0].children_by_field_name("value"), [value]
        fits = _any_holds(_matches(value, self.expand.text(_text_of(each))) for each in patterns)
        body = [each for each in items[0].children if each not in patterns]
        return self._choose(fits, partial(self._all, body), partial(self._case, value, items[1:]))

    def _loop(self, node: Node, body: Node) -> Truth:
        name = _text_of(node.child_by_field_name("variable"))
        if not name:
            entered = node.type == "c_style_for_statement" or _text_of(node).startswith("until")
            is_skipped = not entered and self._all(node.children_by_field_name("condition")) is False
            return self._choose(False if is_skipped else None, partial(self.run, body), lambda: True)
        listed = node.children_by_field_name("value")
        written = (node.text or b"")[: listed[-1].end_byte - node.start_byte].decode() if listed else 'for _ in "$@"'
        for value in self.expand.words(written)[3:]:
            self.variables[name] = [value]
            try:
                self.run(body)
            except Jump as jump:
                if jump.args[0] == "break":
                    break
                if jump.args[0] != "continue":
                    raise
        return True

    def _choose(self, truth: Truth, then: Callable[[], Truth], otherwise: Callable[[], Truth]) -> Truth:
        if truth is not None:
            return then() if truth else otherwise()
        tested = [each.partition(",")[0] for each in origins(*map(as_tested, self._tested))]
        cause = f"{' and '.join(dict.fromkeys(tested)) or 'a condition'} near line {self.line}"
        before, outcomes, truths, self._tested = dict(self.variables), [], [], []
        for branch in (then, otherwise):
            self.open_conditions += 1
            try:
                truths.append(branch())
                outcomes.append(dict(self.variables))
            except Jump:
                truths.append(None)  # a script that is worth importing gets past this
            finally:
                self.open_conditions -= 1
            self._restore(before)
        for name in dict.fromkeys(name for outcome in outcomes for name in outcome):
            if all(outcome.get(name) is before.get(name) for outcome in outcomes):
                continue
            how = "--env can give" if f"${name}" in tested else f"depends on {cause}"
            gap = unknown(f"${name}, which {how}")
            self.set_variable(name, _merged([outcome.get(name, []) for outcome in outcomes], gap))
        return truths[0]


def _negated(truth: Truth) -> Truth:
    return None if truth is None else not truth


def _any_holds(truths: Iterable[Truth]) -> Truth:
    found = set(truths)
    return True if True in found else None if None in found else False


def _matches(text: str, pattern: str) -> Truth:
    text, pattern = as_tested(text), as_tested(pattern)
    return None if first_gap(text, pattern) and pattern != "*" else fnmatchcase(text, pattern)


def holds(words: Sequence[str], with_patterns: bool) -> Truth:
    """Evaluates `test` or `[ ]`, or `[[ ]]` with `with_patterns`."""
    words = [as_tested(word) for word in words]
    if sides := _sides(words, ("||", "-o")):
        return _any_holds(holds(side, with_patterns) for side in sides)
    if sides := _sides(words, ("&&", "-a")):
        return _negated(_any_holds(_negated(holds(side, with_patterns)) for side in sides))
    match words:
        case ["!", _, *_]:
            return _negated(holds(words[1:], with_patterns))
        case ["(", *inner, ")"]:
            return holds(inner, with_patterns)
        case [text] | ["-n", text]:
            return True if without_gaps(text) else None if text else False
        case ["-z", text]:
            return _negated(holds([text], with_patterns))
        case [test, path] if test in _OF_FILES:
            return _OF_FILES[test](path) or (None if path else False)  # what is not here may be on the cluster
        case [left, sign, right] if not first_gap(left, right):
            return _compared(left, sign, right, with_patterns)
    return None if words else False


def _sides(words: Sequence[str], joints: tuple[str, ...]) -> tuple[Sequence[str], ...]:
    for place, word in enumerate(words):
        if word in joints and place and words[:place].count("(") == words[:place].count(")"):
            return words[:place], words[place + 1 :]
    return ()


def _compared(left: str, sign: str, right: str, with_patterns: bool) -> Truth:
    if sign in ("=", "==", "!="):
        return (fnmatchcase(left, right) if with_patterns else left == right) == (sign != "!=")
    try:
        if sign == "=~" and "[:" not in right:
            return bool(re.search(right, left))
        return _OF_NUMBERS[sign](int(left), int(right))
    except (KeyError, ValueError, re.error):
        return None


def _merged(outcomes: list[list[str]], gap: str) -> list[str]:
    if all(each == outcomes[0] for each in outcomes):
        return outcomes[0]
    if any(len(each) > 1 for each in outcomes):
        return either(outcomes, gap)
    texts = [as_tested("".join(each)) for each in outcomes]
    has_flags = any(re.search(r"(^|\s)(--\w|\+*\w+\.[\w.]+=)", each) for each in texts)
    return [" ".join(either([each.split() for each in texts], gap)) if has_flags else gap]
