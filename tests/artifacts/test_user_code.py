import subprocess
import sys

import pytest

from reprise.artifacts.errors import InputError
from reprise.artifacts.files.user_code import UserFunction, anchor_function, anchor_functions

FILES = {
    "lab/__init__.py": "",
    "lab/deep/__init__.py": "from ..scale import SCALE\n",
    "lab/deep/mine.py": "from . import SCALE\ndef half():\n    import extra\n    return SCALE * extra.ONE\n",
    "lab/scale.py": "SCALE = 0.5  # née one half\n",
    "lab/unused.py": "",
    "extra.py": "ONE = 1\n",
}


@pytest.fixture
def folder(tmp_path):
    for name, text in FILES.items():
        (tmp_path / "it's: here" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "it's: here" / name).write_text(text)
    return tmp_path / "it's: here"


def parse(reference, folder):
    return UserFunction.parse(anchor_function(reference, folder))


@pytest.mark.parametrize("reference", ["lab.deep.mine:half", "lab/deep/mine.py:half", "lab/../lab/deep/mine.py:half"])
def test_a_copy_has_what_the_function_imports_and_works_alone(folder, tmp_path, reference):
    function = parse(reference, folder)
    assert function.sources.keys() == FILES.keys() - {"lab/unused.py"}
    copy = function.copy_to(tmp_path / "copy")
    folder.rename(tmp_path / "gone")
    script = (
        "import sys; from reprise.artifacts.files.user_code import *; print(UserFunction.parse(sys.argv[1]).load()())"
    )
    assert subprocess.check_output([sys.executable, "-c", script, copy], text=True) == "0.5\n"


def test_the_way_a_file_was_saved_does_not_count(folder):
    before = parse("lab.deep.mine:half", folder).identity
    (folder / "lab/scale.py").write_text(FILES["lab/scale.py"], encoding="utf-8-sig", newline="\r\n")
    assert parse("lab.deep.mine:half", folder).identity == before


def test_a_module_that_is_not_in_the_folder_is_an_installed_one(folder):
    assert parse("statistics:mean", folder).load()([1, 3]) == 2


def test_a_folder_without_an_init_file_is_a_package_too_and_stays_one(folder):
    (folder / "plain").mkdir()
    (folder / "plain/mine.py").write_text("from plain.other import f")
    (folder / "plain/other.py").write_text("def f(): ...")
    again = anchor_function("plain.mine:f", folder)
    assert parse(again, folder.parent).sources.keys() == {"plain/mine.py", "plain/other.py"}


@pytest.mark.parametrize("reference", ["json:loads", "uses_json:loads"])
def test_a_name_that_is_taken_is_refused(folder, monkeypatch, reference):
    (folder / "uses_json.py").write_text("from json import loads")
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    (folder / "json.py").write_text("def loads(): ...")
    with pytest.raises(InputError, match="`json` already"):
        parse(reference, folder).load()


@pytest.mark.parametrize(
    ("reference", "message"),
    [
        ("missing.py:loss", "Cannot find .*missing.py"),
        ("extra:", "names no function"),
        (":loss", "names no function"),
        ("broken:loss", "broken.py, line 2: this is not valid Python"),
        ("broken.v2.py:loss", "no dot before"),
    ],
)
def test_a_reference_that_cannot_work_is_refused(folder, reference, message):
    for name in ("broken.py", "broken.v2.py"):
        (folder / name).write_text("import json\ndef loss(:\n")
    with pytest.raises(InputError, match=message):
        parse(reference, folder)


def test_the_parts_of_a_reward_are_anchored_too(tmp_path):
    settings = {"reward": {"parts": [{"name": "math"}, {"name": "mine.py:score"}, "unsound"]}, "rollout": None}
    anchor_functions(settings, tmp_path)
    assert settings["reward"]["parts"] == [{"name": "math"}, {"name": f"{tmp_path}/mine.py:score"}, "unsound"]
