"""Checks Reprise's requests, flags and variables against one release of SGLang, and writes its table.

    pip install --no-deps --target FOLDER sglang==0.5.15
    python benchmarks/sglang_releases.py FOLDER [--write]

Run it in the CPU engine environment. Routes, fields and variables are read from the source. Flags come from the
release's own parser, since most are generated. SGLang ignores an unknown field or variable without a word.
"""

import argparse
import ast
import asyncio
import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import httpx

from reprise.engines.accelerators import host_accelerator
from reprise.engines.inference.base import GeneratorSettings, Sampling
from reprise.engines.inference.flags import number_of
from reprise.engines.inference.sglang import client, server
from reprise.engines.inference.sglang.backend import TABLES, Release
from reprise.engines.inference.sglang.launch import installed_command_line

ACCELERATORS = ("cpu", "cuda", "npu")
# What Reprise can do without, and the first pinned release that has it.
SINCE = {
    "/begin_weight_update": (0, 5, 21),
    "/end_weight_update": (0, 5, 21),
    "SGLANG_PYSPY_DUMP_BEFORE_CRASH": (0, 5, 15),
    "SGLANG_CUDA_COREDUMP_BEFORE_CRASH": (0, 5, 15),
}
UNTIL = {"SGLANG_ENABLE_LOGITS_PROCESSER_CHUNK": (0, 5, 21)}  # by then it is the default


class Source:
    def __init__(self, folder: Path) -> None:
        self._runtime = folder / "sglang" / "srt"
        self.release = re.findall(r"version = ['\"](.+)['\"]", (folder / "sglang" / "_version.py").read_text())[0]
        self.classes = {
            node.name: node
            for file in ("managers/io_struct.py", "sampling/sampling_params.py")
            for node in self.nodes(file)
            if isinstance(node, ast.ClassDef)
        }

    def nodes(self, file: str) -> Iterator[ast.AST]:
        return ast.walk(ast.parse((self._runtime / file).read_text()))

    def text(self, *folders: str) -> str:
        return "".join(path.read_text() for folder in folders for path in (self._runtime / folder).rglob("*.py"))

    def handlers(self) -> dict[tuple[str, str], ast.AsyncFunctionDef]:
        """By method and route."""
        found = {}
        for node in self.nodes("entrypoints/http_server.py"):
            for call in node.decorator_list if isinstance(node, ast.AsyncFunctionDef) else ():
                if isinstance(call, ast.Call) and (name := ast.unparse(call.func)).startswith("app.") and call.args:
                    listed = [ast.literal_eval(each.value) for each in call.keywords if each.arg == "methods"]
                    for method in listed[0] if listed else [name[4:].upper()]:
                        found[method, ast.unparse(call.args[0]).strip("'")] = node
        return found

    def fields(self, name: str) -> dict[str, str]:
        """Of a class and its bases, with their types."""
        fields = {}
        for base in self.classes[name].bases if name in self.classes else ():
            fields |= self.fields(ast.unparse(base))
        for node in self.classes[name].body if name in self.classes else ():
            if isinstance(node, ast.AnnAssign):
                fields[ast.unparse(node.target)] = ast.unparse(node.annotation)
            elif isinstance(node, ast.FunctionDef) and node.name == "__init__":
                fields |= {each.arg: "" for each in node.args.args}
        return fields

    def transposes_experts_on(self) -> tuple[str, ...]:
        """Looks for `if _is_npu:` and the like, around a transposition of the loaded weights."""
        return tuple(
            name
            for name in ACCELERATORS
            for function in self.nodes("layers/quantization/unquant.py")
            if isinstance(function, ast.FunctionDef) and function.name == "process_weights_after_loading"
            for node in ast.walk(function)
            if isinstance(node, ast.If) and ast.unparse(node.test) == f"_is_{name}" and "transpose" in ast.unparse(node)
        )

    def must_have(self, name: str) -> bool:
        return SINCE.get(name, ()) <= number_of(self.release) < UNTIL.get(name, (sys.maxsize,))


def settings_on(accelerator: str) -> GeneratorSettings:
    return GeneratorSettings(Path("model"), accelerator, "bfloat16", 64, 512, 1, 60, Path("log"), releases_memory=True)


async def requests_of_the_client() -> list[httpx.Request]:
    """Calls each of its methods, and pauses while a response is under way."""
    requests, aborted = [], asyncio.Event()

    async def reply(request: httpx.Request) -> httpx.Response:
        requests.append(request)
        if request.url.path == "/abort_request":
            aborted.set()
        await aborted.wait()
        if request.url.path == "/get_weights_by_name":
            return httpx.Response(200, json=[0.0])
        return httpx.Response(200, json={"meta_info": {"finish_reason": {"type": "stop"}, "input_token_logprobs": []}})

    generator = client.SglangGenerator("http://127.0.0.1", settings_on("cpu"), httpx.MockTransport(reply))
    await asyncio.gather(generator.complete([1], Sampling(1, 1.0, (2,)), 0), generator.release_memory())
    await generator.join_sync([])
    await generator.begin_update()
    await generator.receive(1, Path("weights"))
    await generator.load(Path("model"), 1)
    await generator.end_update()
    await asyncio.gather(generator.prefill([1]), generator.logprobs([1]), generator.ping())
    return requests


def request_problems(source: Source) -> Iterator[str]:
    handlers = source.handlers()
    for request in asyncio.run(requests_of_the_client()):
        route = request.url.path
        if not (handler := handlers.get((request.method, route))):
            if source.must_have(route):
                yield f"no route {request.method} {route}"
            continue
        parameters = {each.arg: ast.unparse(each.annotation or ast.Constant("")) for each in handler.args.args}
        words = re.findall(r"\w+", " ".join(parameters.values()))
        fields = {name: kind for word in words for name, kind in source.fields(word).items()}
        body: dict[str, Any] = json.loads(request.content or "{}")
        unknown = set(request.url.params) - set(parameters) | set(body) - set(fields)
        unknown |= set(body.get("sampling_params", ())) - set(source.fields("SamplingParams"))
        yield from (f"{route} has no field {name}" for name in unknown)
        for name in set(body) & set(fields):
            if fields[name].startswith("Literal[") and repr(body[name]) not in fields[name]:
                yield f"{route} takes no {name} {body[name]!r}"


def reply_problems(source: Source, table: Release) -> Iterator[str]:
    """Each key that the client or the server's owner looks up must be one that SGLang's source spells."""
    theirs, fields = source.text("managers", "entrypoints"), {flag.field for flag in table.flags.values()}
    for module in (client, server):
        for key in re.findall(r'(?:[\w\])]\[|\.get\()"(\w+)"', Path(str(module.__file__)).read_text()):
            if f'"{key}"' not in theirs and key not in fields:
                yield f"no reply has {key}"


def start_problems(source: Source, parser: argparse.ArgumentParser, table: Release) -> Iterator[str]:
    variables = set(re.findall(r"\bSGLANG_\w+", source.text(".")))
    for name in ACCELERATORS:
        arguments = server.flags(settings_on(name), "127.0.0.1", 1)
        # The parser alone would take an abbreviation.
        if unknown := [each for each in arguments if each[2:].partition("=")[0] not in table.flags]:
            yield from (f"no flag {each}" for each in unknown)
        else:
            parser.parse_args(arguments)
        for variable in server.environment(settings_on(name), "127.0.0.1", "scratch"):
            if variable.startswith("SGLANG_") and variable not in variables and source.must_have(variable):
                yield f"no variable {variable}"


def problems_of(folder: Path, write: bool = False) -> list[str]:
    """The folder's SGLang must be the one that `import sglang` finds."""
    source = Source(folder)
    host_accelerator().prepare_transformers()
    parser, flags = installed_command_line()
    table = Release(transposes_experts_on=source.transposes_experts_on(), flags=flags)
    path = TABLES / f"{'.'.join(map(str, number_of(source.release)))}.json"
    if write:
        path.write_text(table.text())
    problems = {*request_problems(source), *reply_problems(source, table), *start_problems(source, parser, table)}
    if not path.exists() or Release.read(path) != table:
        problems.add(f"{path.name} is not this release's table: run with --write")
    return sorted(problems)


if __name__ == "__main__":
    command = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    command.add_argument("folder", type=Path, help="holds the `sglang` package")
    command.add_argument("--write", action="store_true", help="stores the table for `rollout.raw`")
    options = command.parse_args()
    sys.path.insert(0, str(options.folder))
    found = problems_of(options.folder, options.write)
    print("\n".join(found) or "Everything that Reprise uses is there.")
    sys.exit(bool(found))
