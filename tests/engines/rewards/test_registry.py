"""A built-in reward is one file and one registration, and the identity of the rewards follows their source."""

import ast
import json
import os
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

import reprise
from reprise.artifacts.recipe.sections.reward import BUILT_IN, Part, Reward
from reprise.engines.rewards import identity
from reprise.engines.rewards.registry import descriptions
from tests.files import write_rows

PACKAGE = Path(reprise.__file__).parent
CONTAINS = '''
from reprise.engines.rewards.base import PerGoldReward, verdict


class ContainsReward(PerGoldReward):
    """1 if the response contains the right answer."""

    def grade(self, submission):
        return verdict(submission.response.count(submission.answer) >= self.options.times)

    def accepts_gold(self, gold):
        return gold.isascii()
'''
KNOWN_WITHOUT_GRADING = """
import json
from reprise.artifacts.recipe.sections.reward import Reward
from reprise.engines.rewards.registry import needs_gold, refused_answers
from reprise.engines.rewards.registry import descriptions

reward = Reward(name="contains")
refused = list(refused_answers(reward, "", ["Paris", "Zürich", '["Köln", "Cologne"]']))
listed = "`contains`" in Reward.model_fields["name"].description
print(json.dumps([needs_gold(reward, ""), refused, descriptions()["contains"], listed]))
"""


def copy_of_the_package(folder):
    return shutil.copytree(PACKAGE, folder / "reprise")  # with its bytecode, so that it starts quickly


@pytest.mark.integration
def test_a_new_reward_needs_only_its_file_and_its_registration(tmp_path):
    package = copy_of_the_package(tmp_path / "code")
    (package / "engines/rewards/builtin/contains.py").write_text(CONTAINS)
    section = package / "artifacts/recipe/sections/reward.py"
    registered = section.read_text().replace('    "exact": (),\n', '    "exact": (),\n    "contains": ("times",),\n')
    section.write_text(registered.replace("    right_from: float", "    times: Count = 1\n    right_from: float"))
    rows = [("Paris, yes Paris", "Paris"), ("Paris", "Paris"), ("Roma, Roma", ["Rome", "Roma"])]
    write_rows(tmp_path / "rows.jsonl", [{"response": response, "answer": answer} for response, answer in rows])

    def printed(*command):
        variables = {**os.environ, "PYTHONPATH": str(package.parent), "REPRISE_HOME": str(tmp_path / "home")}
        done = subprocess.run(command, cwd=tmp_path, env=variables, stdout=subprocess.PIPE, check=False, timeout=120)
        return json.loads(done.stdout)

    grade = [Path(sys.executable).with_name("reprise"), "grade", "rows.jsonl", "--json"]
    assert printed(*grade, "--reward", "contains", "reward.times=2")["scores"] == [1, 0, 1]
    assert "exact, contains, " in printed(*grade, "--reward", "contain")["error"]
    assert "`times` is a setting of `contains`, not of `math`" in printed(*grade, "reward.times=2")["error"]
    known = printed(sys.executable, "-c", KNOWN_WITHOUT_GRADING)
    assert known == [True, ["Zürich"], "1 if the response contains the right answer.", True]


def test_the_registered_names_are_the_files_and_each_has_a_description_and_real_options():
    assert set(BUILT_IN) == {file.stem for file in (PACKAGE / "engines/rewards/builtin").glob("[!_]*.py")}
    assert all(line.endswith(".") for line in descriptions().values())
    assert {key for keys in BUILT_IN.values() for key in keys} <= Part.model_fields.keys() & Reward.model_fields.keys()


@pytest.mark.parametrize(
    ("file", "matters"),
    [
        ("engines/rewards/math/numbers.py", True),
        ("engines/rewards/builtin/identity.py", True),
        ("artifacts/data/parsing/boxes.py", True),
        ("artifacts/recipe/sections/reward.py", True),
        ("engines/rewards/grader.py", False),
    ],
)
def test_an_edit_changes_the_identity_just_if_it_could_change_a_grade(tmp_path, monkeypatch, file, matters):
    for name in identity.grading_files():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(PACKAGE / name, tmp_path / name)
    before = identity.reward_identity(Reward())
    monkeypatch.setattr(identity, "_PACKAGE", tmp_path)
    monkeypatch.setattr(identity, "_code_digest", identity._code_digest.__wrapped__)
    assert identity.reward_identity(Reward()) == before
    with (tmp_path / file).open("a") as source:
        source.write("EDITED = True\n")
    assert (identity.reward_identity(Reward()) != before) == matters


def test_the_identity_covers_all_grading_code_that_the_rewards_import():
    grades_nothing = {
        "artifacts/errors.py",
        "artifacts/faults.py",
        "artifacts/redaction.py",
        "engines/system/concurrency.py",
        "artifacts/recipe/sections/base.py",
        "artifacts/files/user_code.py",  # it loads a user's function, whose source has its own digest
        "artifacts/formats/problems.py",  # for what evaluation averages
        "artifacts/data/tokens/tokenizer.py",  # a reward model's, which `version` stands for
        "artifacts/files/model_files.py",
        "artifacts/files/digests.py",
        # They turn a row's columns into its gold, which the digest of the data covers.
        "artifacts/data/parsing/answers.py",
        "artifacts/data/parsing/columns.py",
        "artifacts/recipe/sections/data.py",
    }
    files, imported = identity.grading_files(), set()
    for name in files:
        for node in ast.walk(ast.parse((PACKAGE / name).read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("reprise."):
                imported.add(Path(find_spec(node.module).origin).relative_to(PACKAGE).as_posix())
    assert imported - set(files) == grades_nothing
