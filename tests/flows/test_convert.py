"""`reprise convert`, as a user types it."""

import shutil

import pytest
from safetensors.numpy import load_file

from reprise.artifacts.files.model_files import weight_files
from reprise.artifacts.formats.checkpoints import Checkpoint
from tests.flows.user import User
from tests.watching import descendants

pytestmark = pytest.mark.integration


@pytest.fixture(scope="module")
def user(tmp_path_factory, tiny_models):
    user = User(tmp_path_factory.mktemp("convert"), tiny_models / "moe")
    user.written = converts(user, "model", "new/it's $HERE", "--to=megatron", "--tensor=2", "--expert=4")
    return user


def converts(user, *arguments):
    ended = user.call("convert", *arguments, "--json")
    assert ended.code == 0, ended.err
    return ended.json


def test_a_round_trip_gives_the_same_tensors(user):
    (user.folder / "back").mkdir()
    result = converts(user, "new/it's $HERE", "back", "--to", "hf")
    before = load_file(user.folder / "model/model.safetensors")
    (after,) = map(load_file, weight_files(user.folder / "back"))
    assert {name: each.tobytes() for name, each in after.items()} == {
        name: each.tobytes() for name, each in before.items()
    }
    assert result["tensors"] == user.written["tensors"] == len(before)
    assert result["bytes"] == sum(file.stat().st_size for file in (user.folder / "back").iterdir())
    assert result["seconds"] >= 0
    assert descendants() == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["model", "out"], "required: --to"),
        (["./missing", "out", "--to=megatron"], "There is no"),
        (["missing", "out", "--to=hf"], "is not a folder"),
        (["model", "out", "--to=hf"], "is not a checkpoint of Reprise's"),
        (["new/it's $HERE", "out", "--to=megatron"], "Did you mean `--to hf`?"),
        (["new/it's $HERE", "out", "--to=hf", "--tensor=2"], "`--tensor` is for `--to megatron`"),
        (["model", "out", "--to=megatron", "--expert=5"], "`--expert` is 5, which does not divide the 4 experts"),
        (["model", "out", "--to=megatron", "--pipeline=0"], "Give 1 or more"),
        (["model", "artifacts", "--to=megatron"], "exists already"),
        (["model", "tasks.py/out", "--to=megatron"], "Cannot write"),
    ],
)
def test_bad_input_is_explained_and_writes_nothing(user, arguments, message):
    before = sorted(user.folder.rglob("*"))
    ended = user.call("convert", *arguments)
    assert (ended.code, message in ended.err) == (2, True), ended.err
    assert sorted(user.folder.rglob("*")) == before


def test_a_conversion_that_fails_halfway_leaves_nothing(user):
    damaged = shutil.copytree(user.folder / "new/it's $HERE", user.folder / "damaged/checkpoint")
    (damaged / "__0_0.distcp").write_bytes((damaged / "__0_0.distcp").read_bytes()[:200_000])
    ended = user.call("convert", damaged, "damaged/out", "--to=hf")
    assert (ended.code, "is damaged" in ended.err, "Traceback" in ended.err) == (2, True, False), ended.err
    assert list(damaged.parent.iterdir()) == [damaged]


def test_a_checkpoint_that_failed_its_checksums_is_not_exported(user):
    marked = shutil.copytree(user.folder / "new/it's $HERE", user.folder / "marked")
    (marked / "state.json").write_text("{}")
    Checkpoint(marked, state=None).mark_damaged()
    ended = user.call("convert", marked, "exported", "--to=hf")
    assert (ended.code, "has failed its checksums" in ended.err) == (2, True), ended.err
