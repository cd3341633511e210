import shutil
import subprocess
import sys

import pytest

from reprise.artifacts.errors import EngineError, InputError
from reprise.artifacts.recipe.sections.image import Image, Patch
from reprise.engines.images.sources import uv_environment
from reprise.engines.images.spec import Diff, EnvironmentSpec
from reprise.engines.images.virtualenv import ensure_environment
from tests.engines.images.fixtures import PASSWORD, commit_wheel, private_files, write_patch, write_source, write_wheel

pytestmark = pytest.mark.integration

SETTINGS = {
    "pythons": ["{}.{}".format(*sys.version_info)],
    "torch": "base==1",
    "torch_build": "cpu",
    "pinned": ["pinned==1"],
    "imports": ["base", "pinned"],
    "known_good": ["base", "pinned"],
    "container": {"base": "registry.example/base:1"},
    "extra": [],
}


@pytest.fixture
def build(tmp_path, monkeypatch):
    """Builds from a folder of small wheels, and never asks the default index."""
    wheels = tmp_path / "wheels"
    for name, version, requires in [("base", 1, ""), ("pinned", 1, "absent"), ("pinned", 2, ""), ("extra", 1, "")]:
        write_wheel(wheels, name, version, requires)
    write_wheel(wheels, "demanding", 1, "pinned==2")
    (tmp_path / "no index").mkdir()
    monkeypatch.setenv("PIP_FIND_LINKS", str(wheels))
    monkeypatch.setenv("UV_DEFAULT_INDEX", (tmp_path / "no index").as_uri())
    monkeypatch.delenv("UV_COMPILE_BYTECODE", raising=False)
    monkeypatch.setenv("UV_CACHE_DIR", str(tmp_path / "cache"))
    images = tmp_path / "it's $HOME é"

    def build(image=None, **changes):
        spec = EnvironmentSpec.model_validate(SETTINGS | changes)
        return ensure_environment(spec, images, images / "logs" / "build.log", lambda _: None, image or Image())

    return build


def printed(environment, program):
    return subprocess.check_output([environment.python, "-c", program], text=True).strip()


def test_builds_the_pins_with_bytecode_and_reuses_the_build(build):
    first, second = build(), build()
    assert (first.built, second.built, second.python) == (True, False, first.python)
    assert {"base", "pinned"} <= {path.parents[1].name for path in first.python.parents[1].rglob("*.pyc")}
    assert printed(first, "import pinned; print(pinned.version)") == "1"


def test_uvs_own_variable_turns_bytecode_off(build, monkeypatch):
    monkeypatch.setenv("UV_COMPILE_BYTECODE", "0")
    environment = build(imports=["base"]).python.parents[1]
    assert list(environment.rglob("pinned/__init__.py")) and not list(environment.rglob("pinned/**/*.pyc"))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"extra": ["nowhere"]}, "at `image.packages`: .*nowhere"),
        ({"extra": ["demanding"]}, "at `image.packages`: .*pinned==1"),
        ({"imports": ["base", "missing"]}, "at the import check: ModuleNotFoundError: .*missing"),
        ({"steps": [{"name": "a step", "run": ["uv pip install pinned==2"]}]}, "pinned==1 is 2"),
    ],
)
def test_a_failed_build_says_why_and_is_not_marked_finished(build, tmp_path, changes, cause):
    with pytest.raises(EngineError, match=cause):
        build(**changes)
    assert not list(tmp_path.glob("*/*/reprise-requirements.txt"))


def test_tools_are_checked_before_any_package_and_imports_before_anything_is_compiled(build, tmp_path):
    tools = [{"name": "a compiler", "check": "no-compiler --version | grep 13", "fix": "Install it"}]
    with pytest.raises(EngineError, match=r"at its tools: .*it needs a compiler\. Install it\."):
        build(tools=tools)
    assert not list(tmp_path.glob("*/*/lib/*/site-packages/base"))
    compiled = [{"name": "a long step", "run": [f"touch {tmp_path}/compiled"]}]
    with pytest.raises(EngineError, match="at the imports before compiling"):
        build(imports=["missing"], compiled=compiled)
    assert not (tmp_path / "compiled").exists()


def test_a_retry_does_not_compile_again(build, tmp_path):
    write_source(tmp_path / "wheels", "kernels", 1, tally := tmp_path / "builds")
    install = "uv pip install --no-deps --no-build-isolation --config-settings=torch=1 kernels==1"
    compiled = [{"name": "kernels", "run": [install]}, {"name": "a later step", "run": [f"[ -e {tmp_path}/mended ]"]}]
    with pytest.raises(EngineError, match="at a later step"):
        build(compiled=compiled)
    (tmp_path / "mended").touch()
    assert printed(build(compiled=compiled), "import kernels; print(kernels.version)") == "1"
    assert tally.read_text() == "built\n"


def test_a_patch_changes_its_own_environment_alone_or_fails_the_build(build, tmp_path):
    def patches(old):
        file = write_patch(tmp_path / "a 'b' $c é.patch", "pinned", old, "version = 'patched'")
        file.write_text(file.read_text().rstrip())  # as an editor may save it
        return [Diff.read(Patch(package="pinned", file=str(file)))]

    # `git apply` would skip the file here, and succeed.
    subprocess.run(["git", "init", "--quiet", tmp_path], check=True)
    plain, patched = build(), build(patches=patches("version = 1"))
    assert [printed(each, "import pinned; print(pinned.version)") for each in (plain, patched)] == ["1", "patched"]
    with pytest.raises(EngineError, match=r"`image\.patches\.0` does not apply to the installed pinned"):
        build(patches=patches("version = 0"))


@pytest.mark.parametrize("git_protocol", [2, 0], ids=["single commits", "whole branches only"])
def test_everything_comes_from_a_sites_mirrors_with_its_password(build, tmp_path, monkeypatch, git_protocol):
    site = tmp_path / "site"
    write_wheel(site / "simple" / "private", "private", 1)
    write_wheel(site / "files" / "x86_64", "kernels", 3)
    shutil.copytree(site / "files" / "x86_64", site / "files" / "aarch64")
    revision = commit_wheel(tmp_path / "git" / "adaptor", "adaptor", 2)
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / ".netrc").write_text(f"machine 127.0.0.1 login me password {PASSWORD}\n")
    (tmp_path / ".gitconfig").write_text(f"[protocol]\nversion = {git_protocol}\n")
    run = ["uv pip install ./*.whl"]
    steps = [
        {"name": "adaptor", "git": "https://git.invalid/adaptor", "revision": revision, "run": run},
        {"name": "kernels", "download": "https://files.invalid/{platform}/kernels-3-py3-none-any.whl", "run": run},
        {"name": "for the image", "only": "image", "run": ["false"]},
    ]
    with private_files(site) as address:
        mirrors = [
            {"of": "https://git.invalid/", "at": f"{(tmp_path / 'git').as_uri()}/"},
            {"of": "https://files.invalid/", "at": f"http://{address}/files/"},
        ]
        built = build(Image(indexes=[f"http://{address}/simple"], mirrors=mirrors), steps=steps, extra=["private"])
    program = "import adaptor, kernels, private; print(adaptor.version, kernels.version, private.version)"
    assert printed(built, program) == "2 3 1"


def test_a_sites_wheels_are_asked_for_before_the_build_and_never_come_from_an_index(build, tmp_path):
    steps = [{"name": "the vendor's commit abc", "wheels": ["own-kernels"]}]
    write_wheel(tmp_path / "no index" / "own-kernels", "own_kernels", 9)
    (tmp_path / "no index/own-kernels/index.html").write_text('<a href="own_kernels-9-py3-none-any.whl">9</a>')
    with pytest.raises(InputError, match=r"own-kernels \(the vendor's commit abc\).*PIP_FIND_LINKS"):
        build(steps=steps)
    assert not list(tmp_path.rglob("pyvenv.cfg"))
    write_wheel(tmp_path / "wheels", "own_kernels", 1, "absent")
    assert printed(build(steps=steps), "import own_kernels; print(own_kernels.version)") == "1"


def test_a_password_that_a_step_prints_leaves_the_log(build, monkeypatch):
    monkeypatch.setenv("MIRROR", f"https://me:{PASSWORD}@mirror.invalid/simple")
    with pytest.raises(EngineError, match=r"no answer from https://mirror\.invalid") as raised:
        build(steps=[{"name": "a step", "run": ['echo "error: no answer from $MIRROR"', "false"]}])
    assert PASSWORD not in raised.value.log.read_text()


def test_the_vendors_scripts_hold_for_the_build_and_the_engines(build, tmp_path):
    script = tmp_path / "set env.sh"
    with pytest.raises(InputError, match=r"set env\.sh is not there.*`image\.python`"):
        build(scripts=[str(script)])
    script.write_text('echo chatter; export TOOLKIT="${TOOLKIT:-}with $# arguments"')
    step = {"name": "a step", "run": ['[ "$TOOLKIT, $NO_DEVICE" = "with 0 arguments, yes" ]']}
    given = build(scripts=[str(script)], script_arguments={str(script): ["a b", "c"]})
    assert printed(given, "import os; print(os.environ['TOOLKIT'])") == "with 2 arguments"
    built = build(scripts=[str(script)], steps=[step], build_variables={"NO_DEVICE": "yes"})
    program = "import base, os; print(os.environ['TOOLKIT'], os.environ.get('NO_DEVICE'))"
    assert printed(built, program) == "with 0 arguments None"


def test_pips_variables_are_honoured_unless_uvs_are_set():
    pip = {"PIP_INDEX_URL": "https://mirror.example/simple", "PIP_FIND_LINKS": "/a /b", "PIP_EXTRA_INDEX_URL": "x y"}
    own = {"UV_DEFAULT_INDEX": pip["PIP_INDEX_URL"], "UV_FIND_LINKS": "/a,/b", "UV_INDEX": "x y"}
    assert uv_environment(pip) == pip | own
    assert uv_environment(pip | {"UV_DEFAULT_INDEX": "own"})["UV_DEFAULT_INDEX"] == "own"
