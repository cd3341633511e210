import os
import re
import subprocess
import sys
from itertools import product
from pathlib import Path

import pytest

from reprise.artifacts.errors import InputError
from reprise.artifacts.recipe.sections.image import Image
from reprise.artifacts.recipe.sections.pool import Pool
from reprise.engines.images.containerfile import render
from reprise.engines.images.spec import environment_spec, read_spec
from reprise.engines.images.virtualenv import check_interpreter
from reprise.engines.pools.backends import provide_environment, require_buildable
from reprise.engines.trainers.backends import TRAINERS
from reprise.flows.recipe_files import read_recipe
from tests.engines.images.fixtures import PASSWORD, write_patch, write_wheel
from tests.engines.images.version_sets import SETS

each_set = pytest.mark.parametrize(("pool", "pair"), SETS.values(), ids=SETS)


def containerfile(pool, pair=(), **settings):
    image = Image(**settings)
    return render(environment_spec(pool, image, *pair), image)


def commands(text):
    """Each RUN, as the tool hands it to bash."""
    runs = [line for line in text.replace("\\\n", "").splitlines() if line.startswith("RUN ")]
    return [re.sub(r"^RUN( +--mount=\S+)*", "", run) for run in runs]


@each_set
def test_each_set_pins_the_engines_once_and_names_no_index(pool, pair):
    spec, (trainer, generator) = environment_spec(pool, Image(), *pair), pair
    engines = {generator, *["megatron-core"] * (trainer == "megatron")}
    assert {"torch", "ray", "transformers", *engines} <= spec.versions.keys()
    TRAINERS[trainer].require_transformers(spec.versions["transformers"])
    assert spec.versions["ray"] == environment_spec(Pool(), Image()).versions["ray"]
    assert all("==" in line and "://" not in line for line in spec.pinned)
    releases = {tuple(pin.split("==")) for pin in spec.pins if ";" not in pin}
    assert len(releases) == len(dict(releases))


@pytest.mark.parametrize("name", [name for name in SETS if name.startswith("910")])
def test_an_ascend_set_has_the_vendors_code_for_its_engines_and_its_chip(name):
    pool, (trainer, generator) = SETS[name]
    spec = environment_spec(pool, Image(), trainer, generator)
    brought = [wheel for step in spec.steps for wheel in step.wheels]
    assert spec.versions["torch-npu"].startswith(f"{spec.versions['torch']}.post")
    assert {"910b": "-910b-", "910c": "-a3-"}[pool.device] in spec.container.base
    assert spec.container.base.endswith(f"py{spec.pythons[0]}")
    assert brought.count("mindspeed") == 1
    assert spec.versions["mindspeed"] == {"megatron": "0.16.0", "fsdp": "0.12.1"}[trainer]
    assert ("mindspeed-mm" in brought) == ("mindspeed-mm" in spec.versions) == (trainer == "fsdp")
    assert spec.versions.get("vllm-ascend") == spec.versions.get("vllm")
    assert ("vllm-ascend" in brought) == (generator == "vllm" and pool.device == "910c")


def test_every_pair_of_engines_has_an_ascend_set_or_is_refused_with_one_that_has():
    pairs = product(("910b", "910c"), ("megatron", "fsdp"), ("sglang", "vllm"))
    assert {"-".join(each) for each in pairs} - SETS.keys() == {"910b-fsdp-sglang"}
    versions = environment_spec(Pool(accelerator="npu", device="910b"), Image(), "fsdp", "sglang").versions
    with pytest.raises(InputError, match=r"Set rollout\.backend=vllm"):
        TRAINERS["fsdp"].require_transformers(versions["transformers"])


def test_what_a_base_image_has_is_not_installed_over_it():
    spec = environment_spec(Pool(), Image()).model_copy(update={"in_base": ("engine==1",)})
    text = render(spec, Image())
    assert "uv venv" not in text and re.search(r"> excluded.txt printf[^;]* torch \\\s+engine;", text)


def test_a_spec_extends_others(tmp_path):
    (tmp_path / "parts").mkdir()
    (tmp_path / "parts/pins.txt").write_text("a==1\nab==1\n")
    (tmp_path / "parts/base.yaml").write_text(
        "{pythons: ['3.11'], torch: torch==1, imports: [a], lock: pins.txt, container: {base: x, system_packages: [y]},"
        " steps: [{name: old, wheels: [w]}, {name: kept}]}"
    )
    own = "torch: torch==2, imports: [b], pinned: [a==2], container: {base: z}, steps: [{name: new, wheels: [w]}]"
    (tmp_path / "own.yaml").write_text(f"{{extends: [parts/base.yaml], {own}}}")
    spec = read_spec(tmp_path / "own.yaml")
    assert (spec.torch, spec.imports, spec.pinned) == ("torch==2", ("a", "b"), ("a==2", "ab==1"))
    assert (spec.container.base, spec.container.system_packages) == ("z", ("y",))
    assert [step.name for step in spec.steps] == ["kept", "new"]


@each_set
def test_each_containerfile_is_valid_bash_and_a_users_changes_come_last(pool, pair, tmp_path):
    patch = {"package": "sglang", "file": str(write_patch(tmp_path / "a.patch", "sglang", "a", "b"))}
    plain = containerfile(pool, pair)
    changed = containerfile(pool, pair, packages=["sympy"], system_packages=["jq"], patches=[patch])
    assert changed.startswith(plain[: plain.index("# the import check")])
    subprocess.run(["bash", "-n"], input="\n".join(commands(changed)), text=True, check=True)


@each_set
def test_mirrors_leave_no_address_of_the_internet_in_use(pool, pair):
    base = environment_spec(pool, Image(), *pair).container.base.partition("/")[0]
    mirrors = [{"of": base, "at": "site.example"}, {"of": "https://", "at": "https://site.example/"}]
    text = containerfile(pool, pair, mirrors=mirrors, platform="aarch64")
    assert text.startswith("FROM --platform=linux/arm64 site.example/")
    assert all(url.startswith("https://site.example/") for url in re.findall(r"--remote-name '?([^\s';]+)", text))
    assert "url.https://site.example/.insteadOf" in text
    assert not re.search("[-_]x86_64", text)


def printed_by(word, stand_ins, folder, **variables):
    """What the first layer with that word prints, when functions of bash stand in for its programs."""
    run = next(each for each in commands(containerfile(Pool())) if word in each)
    script = stand_ins + run.replace(". /opt/reprise/build.sh;", "set -eo pipefail;")
    variables["PATH"] = os.environ["PATH"]
    return subprocess.check_output(["bash", "-c", script], cwd=folder, text=True, env=variables).split()


def test_a_folder_of_wheels_is_torchs_source_only_if_it_has_torch(tmp_path):
    def backend(**variables):
        return printed_by("UV_TORCH_BACKEND", 'uv() { echo "${UV_TORCH_BACKEND:-}"; }; ', tmp_path, **variables)

    links = f"{tmp_path},{write_wheel(tmp_path / 'my wheels', 'torch_npu', 1).parent}"
    assert backend() == backend(UV_FIND_LINKS=links) == ["cpu"]
    write_wheel(tmp_path / "my wheels", "torch", 1)
    assert backend(UV_FIND_LINKS=links) == backend(UV_INDEX="https://mirror.invalid") == []


def test_pip_is_told_to_trust_an_index_without_tls(tmp_path):
    python = "python3() { case $1 in -m) echo $PIP_TRUSTED_HOST ;; *) echo 3.11 ;; esac; }; uv() { :; }; "
    indexes = {"UV_DEFAULT_INDEX": "http://me:x@a.invalid:81/simple", "UV_INDEX": "https://b.invalid http://c.invalid"}
    assert printed_by("--target installer", python, tmp_path, **indexes) == ["a.invalid:81", "c.invalid"]


def test_a_users_text_stays_text(tmp_path):
    packages = ["a>=1 ; python_version < '4'", 'b @ file:///my "wheels"/$(touch ran) `touch ran` é #.whl', "c\\"]
    (run,) = [each for each in commands(containerfile(Pool(), packages=packages)) if "a>=1" in each]
    shown = "uv() { printf '%s\\n' \"$@\"; }; " + run.replace(". /opt/reprise/build.sh;", "")
    assert subprocess.check_output(["bash", "-c", shown], cwd=tmp_path, text=True).splitlines()[-3:] == packages
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("image.base=mirror.example/a:1", "`image.base` would have no effect, because the local pool"),
        ("image.python=/bin/sh image.packages=[a]", "`image.packages` would have no effect, because `image.python`"),
        ("image.python=python3", "Give its whole path"),
        ("image.python=/no/python", "no program on this machine"),
        ("pool.kind=existing image.packages=[a]", "`image.packages` would have no effect, because the nodes"),
        ("pool.kind=kuberay", "Set `image.repository`"),
        ("pool.kind=kuberay image.prebuilt=a.example/b:1 image.platform=aarch64", "`image.platform` would have no"),
        ("pool.kind=kuberay image.repository=a.example/b image.python=/bin/sh", "`image.python` would have no"),
        ("image.repository=a.example/b:1", "without a tag"),
        ("image.repository=team/engines", "HOST/NAME"),
        (f"image.prebuilt=me:{PASSWORD}@a.example/b:1", "has credentials"),
        (f"image.indexes=[https://me:{PASSWORD}@a.example/simple]", "has credentials"),
        (f"image.packages.0=a@https://a.example/a.whl?token={PASSWORD}", "has credentials"),
        ("image.system_packages=[a;reboot]", "not an apt package"),
        ("image.mirrors.0.of=github.com/ image.mirrors.0.at=https://a.example/", "Give two URLs"),
        ("image.mirrors.0.of=github.com/ image.mirrors.0.at=a.example/", "but the base image is docker.io"),
        ("image.patches.0.package=sglang image.patches.0.file=absent", "Cannot read the patch /.*absent"),
        ("image.patches.0.package=sglang image.patches.0.file=notes", "changes no file"),
        ("image.patches.0.package=megatron image.patches.0.file=a.patch", "not in the package `megatron`"),
    ],
)
def test_what_cannot_work_is_refused_with_the_fix(tmp_path, overrides, message):
    write_patch(tmp_path / "a.patch", "sglang", "a", "b")
    (tmp_path / "notes").write_text("--- no patch\n")
    with pytest.raises(InputError, match=message) as raised:
        require_buildable(read_recipe("demo", overrides.split(), tmp_path))
    assert PASSWORD not in str(raised.value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[a]", "must be YAML with keys"),
        ("format: 99", "Upgrade Reprise"),
        ("torch: a\nstep: 1", "pythons: .* step: "),
        ("extends: own.yaml", "extends itself"),
        ("extends: [absent.yaml]", "absent.yaml"),
    ],
)
def test_another_packages_spec_is_checked(tmp_path, text, message):
    (tmp_path / "own.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        read_spec(tmp_path / "own.yaml")


def test_an_existing_pool_builds_nothing(tmp_path):
    def python(*overrides):
        recipe = read_recipe("demo", ["pool.kind=existing", *overrides], tmp_path)
        return provide_environment(recipe, tmp_path / "images", tmp_path / "log", print).python

    assert (python(), python("image.python=/my nodes/é")) == (Path("/opt/reprise/bin/python"), Path("/my nodes/é"))
    assert not any(tmp_path.iterdir())


def test_a_named_interpreter_must_import_the_engines_and_its_upgrades_are_seen(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "it's $HOME é"], check=True)
    python, (packages,) = tmp_path / "it's $HOME é/bin/python", tmp_path.glob("*/lib/*/site-packages")
    spec = environment_spec(Pool(), Image()).model_copy(update={"imports": ("engine",)})
    with pytest.raises(InputError, match=r"cannot import the engines: .*No module named 'engine'"):
        check_interpreter(python, spec, tmp_path / "log")

    (packages / "engine.py").touch()
    (packages / "engine.dist-info").mkdir()
    digests = []
    for version in (1, 1, 2):
        (packages / "engine.dist-info" / "METADATA").write_text(f"Name: engine\nVersion: {version}\n")
        digests.append(check_interpreter(python, spec, tmp_path / "log").digest)
    assert digests[0] == digests[1] != digests[2]
