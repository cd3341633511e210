"""What packages define: in Python or its stubs, and as operators of torch, by their schemas."""

import ast
import re
import warnings
from collections import defaultdict
from functools import cache
from importlib.util import resolve_name
from inspect import Parameter, Signature
from typing import NamedTuple

_SCHEMA = re.compile(rb'(?:\0|def\(\s*")(?:\w+::)?(\w+)(?:\.\w+)?\(([ -~]*?)\) ?-> ?[(\w]')
_JOINED_LITERALS = re.compile(rb'"\s+"')
_ARGUMENT = re.compile(r"(?:[^,\[(]|\[[^\]]*\]|\([^)]*\))+")
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_ANY_CALL = Signature([Parameter("all", Parameter.VAR_POSITIONAL), Parameter("named", Parameter.VAR_KEYWORD)])
_STAR = "*"


class _Import(NamedTuple):
    module: str
    names: tuple[str, ...]


class Definitions:
    def __init__(self, packages, files_with_operators):
        """`packages` has the folder of each, by its name."""
        self._packages, self._operators = packages, defaultdict(list)
        for file in files_with_operators:
            for name, arguments in _SCHEMA.findall(_JOINED_LITERALS.sub(b"", file.read_bytes())):
                self._operators[name.decode()].append(_signature_of_schema(arguments.decode()))
        for method in (self._find, self._assigned_to, self._files, self._bindings):
            setattr(self, method.__name__, cache(method))

    def knows_signature(self, name):
        return _ANY_CALL not in (self._find(name) or [_ANY_CALL])

    def problem(self, use):
        """None if the use is right, or if only running the code could tell."""
        problem = "is not there"
        for signature in self._find(use.name):
            try:
                bind = signature.bind_partial if use.unpacks or use.positional is None else signature.bind
                bind(*[None] * (use.positional or 0), **dict.fromkeys(use.keywords))
                return None
            except TypeError as error:
                problem = f"is called wrongly: {error}"
        return problem

    def _find(self, name):
        """The signature of each definition of a dotted name. What is no function takes any call."""
        package, *parts = name.replace("torch_npu.atb.", "torch_npu.").split(".")
        # torch_npu makes a function of each operator as it is imported.
        if package in ("operators", "torch_npu") and parts and parts[0] in self._operators:
            return [_ANY_CALL] if parts[1:] else self._operators[parts[0]]
        if package == "operators":
            return []
        return self._find_in(package, tuple(parts), ()) or [_ANY_CALL] * (parts[0] in self._assigned_to(package))

    def _assigned_to(self, package):
        """The names that its other modules put on it."""
        assignment = re.compile(rf"^ *{package}\.(\w+) = ".encode(), re.MULTILINE)
        files = self._packages[package].rglob("*.py")
        return {name.decode() for file in files for name in assignment.findall(file.read_bytes())}

    def _find_in(self, module, parts, seen):
        if not self._packages.get(module.partition(".")[0]):
            return [_ANY_CALL]
        if self._is_compiled(module):
            return [_ANY_CALL]
        if (module, parts) in seen or self._files(module) is None:
            return []
        if not parts or parts[0] in ("__file__", "__path__"):
            return [_ANY_CALL]
        bindings = self._bindings(module)
        first, rest, seen, found = parts[0], parts[1:], (*seen, (module, parts)), []
        for each in bindings.get(first, ()):
            if isinstance(each, _Import):
                found += self._find_in(each.module, (*each.names, *rest), seen)
            elif not rest or self._files(f"{module}.{first}") is None:
                found.append(_ANY_CALL if rest else _signature_of(each))
        found = found or self._find_in(f"{module}.{first}", rest, seen)
        for each in () if found else bindings.get(_STAR, ()):
            found += self._find_in(each.module, parts, seen)
        return found

    def _is_compiled(self, module):
        """Or inside a module that is. With a stub, it counts as source."""
        files, parent = self._files(module), module.rpartition(".")[0]
        return self._is_compiled(parent) if files is None else any(file.suffix == ".so" for file in files)

    def _files(self, module):
        """Its source and stub, or else its compiled file. None if there is no such module."""
        package, *parts = module.split(".")
        path = self._packages[package].joinpath(*parts)
        files = [
            each
            for stem in (path, path / "__init__")
            for end in (".py", ".pyi")
            if (each := stem.with_suffix(end)).is_file()
        ]
        return files or list(path.parent.glob(f"{path.name}.*so")) or ([] if path.is_dir() else None)

    def _bindings(self, module):
        """Each name's definitions."""
        bindings = defaultdict(list)
        for file in self._files(module):
            with warnings.catch_warnings(action="ignore"):
                tree = ast.parse(file.read_bytes())
            for name, bound in _bound_by(tree, module if file.stem == "__init__" else module.rpartition(".")[0]):
                bindings[name].append(bound)
        return bindings


def _bound_by(node, package):
    if isinstance(node, (*_FUNCTIONS, ast.ClassDef)):
        yield node.name, node
    elif isinstance(node, ast.Import):
        for each in node.names:
            first = each.name.partition(".")[0]
            yield each.asname or first, _Import(each.name if each.asname else first, ())
    elif isinstance(node, ast.ImportFrom):
        source = resolve_name("." * node.level + (node.module or ""), package)
        for each in node.names:
            yield each.asname or each.name, _Import(source, (each.name,))
    elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
        yield node.id, node
    else:
        for child in ast.iter_child_nodes(node):
            yield from _bound_by(child, package)


def _signature_of(node):
    is_class = isinstance(node, ast.ClassDef)
    if is_class:
        node = next((each for each in node.body if getattr(each, "name", "") == "__init__"), None)
    if not isinstance(node, _FUNCTIONS):
        return _ANY_CALL
    given = node.args
    positional = [(each, Parameter.POSITIONAL_ONLY) for each in given.posonlyargs]
    positional += [(each, Parameter.POSITIONAL_OR_KEYWORD) for each in given.args]
    defaults = [None] * (len(positional) - len(given.defaults)) + given.defaults
    parameters = [
        _parameter(each.arg, kind, default) for (each, kind), default in zip(positional, defaults, strict=True)
    ]
    parameters += [Parameter(given.vararg.arg, Parameter.VAR_POSITIONAL)] if given.vararg else []
    for each, default in zip(given.kwonlyargs, given.kw_defaults, strict=True):
        parameters.append(_parameter(each.arg, Parameter.KEYWORD_ONLY, default))
    parameters += [Parameter(given.kwarg.arg, Parameter.VAR_KEYWORD)] if given.kwarg else []
    return Signature(parameters[is_class:])


def _signature_of_schema(arguments):
    parameters, kind = [], Parameter.POSITIONAL_OR_KEYWORD
    for argument in filter(None, map(str.strip, _ARGUMENT.findall(arguments))):
        declared, has_default, _ = argument.partition("=")
        if argument == _STAR:
            kind = Parameter.KEYWORD_ONLY
        else:
            name = re.sub(r"\W|^(?=\d|(lambda|from|in)$)", "_", declared.split()[-1])
            parameters.append(_parameter(name, kind, has_default))
    return Signature(parameters, __validate_parameters__=False)


def _parameter(name, kind, has_default):
    return Parameter(name, kind, default=None if has_default else Parameter.empty)
