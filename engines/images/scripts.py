"""Turns an environment spec into bash scripts. The same scripts build the image and the virtual environment.

They run in the environment's folder, with its `python` and `uv` on PATH. Files in that folder are named without a path,
because uv splits the path of a constraints file at spaces.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from shlex import join, quote
from typing import Literal

from reprise.artifacts.recipe.sections.image import Image
from reprise.engines.images.sources import OWN_SOURCES, git_variables, index_variables, mirrored
from reprise.engines.images.spec import Diff, EnvironmentSpec, Step, patch_name

Target = Literal["image", "virtualenv"]
ACTIVE_VARIABLE = "REPRISE_ACTIVE"
_WITHIN_PINS = "--constraints=pins.txt --excludes=excluded.txt"
_FIND_PACKAGE = "import importlib.util as u, sys; print(*list(u.find_spec(sys.argv[1]).submodule_search_locations)[:1])"
_COMPARE_RELEASES = (
    "import importlib.metadata as m, sys; "
    'found = {pin: m.version(pin.split("==")[0]).split("+")[0] for pin in sys.argv[1:]}; '
    'wrong = [f"{pin} is {release}" for pin, release in found.items() if pin.split("==")[1] != release]; '
    'sys.exit("error: " + ", ".join(wrong) if wrong else 0)'
)


@dataclass(frozen=True)
class Script:
    """One step of a build, which is one layer in an image. It stops at the first command that fails."""

    title: str
    commands: Sequence[str]
    files: tuple[str, ...] = ()
    """The files that it reads from the build context."""


def write_lines(file: str, lines: Sequence[str]) -> str:
    return " \\\n      ".join([f"> {file} printf '%s\\n'", *map(quote, lines or [""])])


def activation(spec: EnvironmentSpec) -> list[str]:
    """Sources the vendor's setup scripts. Child processes skip them, since they take seconds and lengthen PATH."""
    if not spec.scripts:
        return []
    sourced = " ".join(f". {join([script, *spec.script_arguments.get(script, ())])};" for script in spec.scripts)
    return [
        # In a function, so that they do not take the caller's arguments for their own.
        f"_vendor_scripts() {{ {sourced} }}",
        f'if [ -z "${{{ACTIVE_VARIABLE}:-}}" ]; then export {ACTIVE_VARIABLE}=1; _vendor_scripts >&2; fi',
    ]


def build_settings(spec: EnvironmentSpec, image: Image) -> list[str]:
    """The lines that come before each script."""
    variables = {
        "UV_NO_PROGRESS": "1",
        "NO_COLOR": "1",
        # Without bytecode, SGLang takes more than twice as long to start.
        "UV_COMPILE_BYTECODE": "1",
        # A vendor's index often has other releases of common packages, and must not hide the pinned ones.
        "UV_INDEX_STRATEGY": "unsafe-first-match",
        "GIT_TERMINAL_PROMPT": "0",
        **index_variables(image.indexes),
        **git_variables(image.mirrors),
    }
    return [
        *(["unset UV_INDEX UV_INDEX_URL UV_EXTRA_INDEX_URL"] if image.indexes else []),
        *(f"export {name}={quote(value)}" for name, value in variables.items()),
        *(f'export {name}="{value}"' for name, value in spec.build_variables.items()),
    ]


def install_scripts(spec: EnvironmentSpec, image: Image, target: Target, platform: str) -> Iterator[Script]:
    """Installs the known-good set of packages, which seldom changes."""
    if spec.tools:
        checks = [_or_fail(f"{{ {each.check}; }}", f"it needs {each.name}. {each.fix}.") for each in spec.tools]
        yield Script("its tools", checks)
    wanted, excluded = [spec.torch, *spec.in_base, *spec.resolved], list(spec.excluded)
    if spec.in_base and target == "image":
        # A base image often has other builds of their dependencies than they declare, on purpose.
        excluded += [pin.partition("==")[0] for pin in (spec.torch, *spec.in_base)]
    lists = [write_lines("pins.txt", spec.pins), write_lines("excluded.txt", excluded)]
    yield Script("torch", [*lists, *_torch_source(spec), f"uv pip install {_WITHIN_PINS} {join(wanted)}"])
    if spec.pinned:
        last_pins = f"tail -n {len(spec.pinned)} pins.txt"
        yield Script("the pinned packages", [f"{last_pins} | uv pip install --no-deps --requirements=-"])

    def scripts_of(steps: Sequence[Step]) -> Iterator[Script]:
        for step in steps:
            if step.only in (None, target):
                yield Script(step.name, [*_fetch(step, image, platform), *_install_wheels(step), *step.run])

    yield from scripts_of(spec.steps)
    if spec.compiled:
        yield Script("the imports before compiling", [_import(spec)])
        yield from scripts_of(spec.compiled)


def user_scripts(spec: EnvironmentSpec) -> Iterator[Script]:
    """Installs `image.packages` and applies `image.patches`."""
    if spec.extra:
        # With torch, so that a package that needs it takes the build that is there.
        install = f"uv pip install {_WITHIN_PINS} -- {join([spec.torch, *spec.extra])}"
        yield Script("`image.packages`", [*_torch_source(spec), install])
    for index, patch in enumerate(spec.patches):
        yield Script(f"`image.patches.{index}`", _apply(patch, index), files=(patch_name(index),))


def import_check(spec: EnvironmentSpec) -> Script:
    """Checks that the finished build has the pinned versions, and can import the engines."""
    releases = join(f"{name}=={version}" for name, version in spec.versions.items())
    return Script("the import check", [f"python -c {quote(_COMPARE_RELEASES)} {releases}", _import(spec)])


def _import(spec: EnvironmentSpec) -> str:
    return join(["python", "-c", f"import {', '.join(spec.imports)}"])


def _or_fail(command: str, problem: str) -> str:
    return f"{command} || {{ echo {quote(f'error: {problem}')} >&2; exit 1; }}"


def _torch_source(spec: EnvironmentSpec) -> list[str]:
    """Takes torch from PyTorch's index unless the user has a source. The default index's build is gigabytes larger."""
    if not spec.torch_build:
        return []
    own = "".join(f"${{{name}:-}}" for name in OWN_SOURCES if name != "UV_FIND_LINKS")
    return [
        f'own="{own}"',
        # A folder of other wheels is no source of torch.
        'IFS=, read -ra links <<< "${UV_FIND_LINKS:-}"',
        'for link in "${links[@]}"; do wheels=("$link"/torch-*.whl)',
        'if [ ! -d "$link" ] || [ -e "${wheels[0]}" ]; then own=1; fi; done',
        f'[ -n "$own" ] || export UV_TORCH_BACKEND={quote(spec.torch_build)}',
    ]


def _fetch(step: Step, image: Image, platform: str) -> list[str]:
    # Not in the environment's folder: vendors' build scripts fail on a path with a space.
    commands = ["source=$(mktemp -d)", """trap 'rm -rf "$source"' EXIT""", 'cp pins.txt excluded.txt "$source"']
    commands.append('cd "$source"')
    if step.git and step.revision:
        revision = quote(step.revision)
        commands += [
            "git init --quiet",
            f"git remote add origin {quote(step.git)}",
            # Some servers and mirrors do not let a single commit be fetched.
            f"if git fetch --quiet --depth=1 origin {revision}; then git checkout --quiet FETCH_HEAD",
            f"else git fetch --quiet --tags origin; git checkout --quiet {revision}; fi",
        ]
    if step.download:
        address = mirrored(step.download.replace("{platform}", platform), image.mirrors)
        commands.append(f"curl -fsSL --retry 3 --netrc-optional --remote-name {quote(address)}")
    return commands


def _install_wheels(step: Step) -> list[str]:
    # Never from an index, where the same names belong to other builds or to other people.
    return [f"uv pip install --no-index --no-build --no-deps {join(step.wheels)}"] if step.wheels else []


def _apply(patch: Diff, index: int) -> list[str]:
    def or_fail(command: str, problem: str) -> str:
        return _or_fail(command, f"`image.patches.{index}` {problem}")

    # Not `git apply`, which skips files in silence when the folder is inside a repository.
    apply = f'patch -d "$folder" -p{patch.strip} --forward --batch --fuzz=0 --no-backup-if-mismatch'
    return [
        or_fail(
            f"folder=$(python -c {quote(_FIND_PACKAGE)} {patch.package})",
            f"is for the package {patch.package}, which is not installed. Use the name that Python imports.",
        ),
        or_fail(
            f"{apply} < {patch_name(index)}",
            f"does not apply to the installed {patch.package}. Make it again from the pinned release.",
        ),
        # Packages ship files that are not meant to compile.
        'python -m compileall -qq "$folder" || true',
    ]
