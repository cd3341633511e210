"""Finds what a package's source uses from other packages."""

import ast
import re
import warnings
from dataclasses import dataclass

# torch_npu puts these on torch.
_ON_TORCH = {"torch.npu.": "torch_npu.npu.", "torch.ops.npu.": "operators."}
_GUARDS = re.compile(r"hasattr\(|find_spec\(|TYPE_CHECKING")
_CAUGHT = re.compile(r"ImportError|ModuleNotFoundError|AttributeError|Exception")


@dataclass(frozen=True)
class Use:
    name: str
    """Dotted, from the package."""
    place: str
    positional: int | None = None
    """None unless it is a call."""
    keywords: tuple[str, ...] = ()
    unpacks: bool = False
    """With `*` or `**`, it may have more arguments than those."""


def uses_in(file, place, packages, elsewhere):
    """Leaves out what is under an `if` that matches `elsewhere`, and what the code is ready to find missing."""
    text = file.read_text("utf-8")
    if not any(name in text for name in (*packages, *_ON_TORCH)):
        return []
    with warnings.catch_warnings(action="ignore"):
        finder = _Finder(place, elsewhere)
        finder.visit(ast.parse(text))
    wanted = (*packages, "operators")
    return [use for use in finder.uses if use.name.partition(".")[0] in wanted and use.name not in finder.assigned]


class _Finder(ast.NodeVisitor):
    def __init__(self, place, elsewhere):
        self.uses, self._place, self._elsewhere = [], place, elsewhere
        self._imported, self.assigned = {}, set()

    def visit_Import(self, node):
        for each in node.names:
            self._note(each.name, node)
            first = each.name.partition(".")[0]
            self._imported[each.asname or first] = each.name if each.asname else first

    def visit_ImportFrom(self, node):
        for each in node.names:
            self._imported.pop(each.asname or each.name, None)
            if not node.level and each.name != "*":
                self._imported[each.asname or each.name] = name = f"{node.module}.{each.name}"
                self._note(name, node)

    def visit_FunctionDef(self, node):
        self._imported.pop(node.name, None)
        outer, self._imported = self._imported, dict(self._imported)
        for argument in ast.walk(node.args):
            self._imported.pop(getattr(argument, "arg", None), None)
        self.generic_visit(node)
        self._imported = outer

    visit_AsyncFunctionDef = visit_FunctionDef

    def visit_If(self, node):
        test = ast.unparse(node.test)
        skips = _GUARDS.search(test) or (self._elsewhere.search(test) and not re.search(r"\b(not|or)\b", test))
        for each in node.orelse if skips else [node.test, *node.body, *node.orelse]:
            self.visit(each)

    def visit_Try(self, node):
        is_ready = any(not each.type or _CAUGHT.search(ast.unparse(each.type)) for each in node.handlers)
        for each in node.finalbody if is_ready else ast.iter_child_nodes(node):
            self.visit(each)

    def visit_Name(self, node):
        if isinstance(node.ctx, ast.Store):
            self._imported.pop(node.id, None)

    def visit_Attribute(self, node):
        if not (name := self._resolved(node)):
            self.generic_visit(node)
        elif isinstance(node.ctx, ast.Load):
            self._note(name, node)
        else:
            self.assigned.add(name)

    def visit_Call(self, node):
        if name := self._resolved(node.func):
            plain = [each for each in node.args if not isinstance(each, ast.Starred)]
            keywords = tuple(each.arg for each in node.keywords if each.arg)
            unpacks = len(plain) + len(keywords) < len(node.args) + len(node.keywords)
            self._note(name, node, len(plain), keywords, unpacks)
        for each in [*node.args, *node.keywords] if name else ast.iter_child_nodes(node):
            self.visit(each)

    def _resolved(self, node):
        if isinstance(node, ast.Attribute):
            return (owner := self._resolved(node.value)) and f"{owner}.{node.attr}"
        return self._imported.get(node.id) if isinstance(node, ast.Name) else None

    def _note(self, name, node, *call):
        for start, own in _ON_TORCH.items():
            name = own + name.removeprefix(start) if name.startswith(start) else name
        self.uses.append(Use(name, f"{self._place}:{node.lineno}", *call))
