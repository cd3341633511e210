import shutil

from reprise.artifacts.checkpoints import Checkpoints, CheckpointState, Probe, newest_checkpoint

LINEAGE = {"model.digest": "a" * 64, "data.rows": 50}


def save(folder, step, lineage=LINEAGE, keep=2):
    checkpoints = Checkpoints(folder)
    draft = checkpoints.begin()
    (draft / "shard").write_text("weights")
    probe = Probe(token_ids=[1], logprobs=[])
    checkpoints.commit(
        draft, CheckpointState(step=step, lineage=lineage, precision="float32", probe=probe, checksums={}), keep
    )
    return checkpoints.folder(step)


def on_disk(folder):
    return sorted(Checkpoints(folder).root.iterdir())


def test_only_the_newest_stay(tmp_path):
    saved = [save(tmp_path, step) for step in (9, 10, 11)]
    assert on_disk(tmp_path) == saved[1:]


def test_a_users_own_folders_are_left_alone(tmp_path):
    first = save(tmp_path, 1)
    own = [shutil.copytree(first, first.with_suffix(".keep")), first.with_name("step-000001-hf")]
    own[1].mkdir()
    last = save(tmp_path, 2, keep=1)
    assert set(on_disk(tmp_path)) == {*own, last}


def test_a_half_written_one_is_passed_over_with_a_warning(tmp_path):
    whole = save(tmp_path, 1, keep=1)
    (Checkpoints(tmp_path).begin() / "shard").write_text("wei")
    checkpoint, (warning,) = newest_checkpoint([tmp_path], LINEAGE, 99)
    assert checkpoint.folder == whole
    assert warning.endswith("is half written. It is passed over.")


def test_a_damaged_one_is_passed_over_and_never_displaces_a_whole_one(tmp_path):
    whole, *damaged = (save(tmp_path, step, keep=4) for step in (2, 3, 4, 8))
    for each in damaged:
        (each / "shard").write_text("wei")
    checkpoint, warnings = newest_checkpoint([tmp_path], LINEAGE, 99)
    assert checkpoint.folder == whole
    assert ["shard is missing or incomplete" in warning for warning in warnings] == [True] * 3
    again = save(tmp_path, 4, keep=2)
    assert on_disk(tmp_path) == [whole, again]
    assert newest_checkpoint([tmp_path], LINEAGE, 99)[0].folder == again


def test_a_resume_needs_the_same_lineage_and_no_more_steps_and_says_what_differs(tmp_path):
    wanted = save(tmp_path / "one", 4)
    save(tmp_path / "one", 8)
    save(tmp_path / "two", 5, lineage={"model.digest": "c" * 64, "data.rows": 1, "seed": 1})

    def search(lineage, steps):
        return newest_checkpoint(tmp_path.iterdir(), lineage, steps)

    assert (search(LINEAGE, 6)[0].folder, search(LINEAGE, 6)[1]) == (wanted, [])
    nothing, (warning,) = search({"model.digest": "b" * 64, "data.rows": 49}, 9)
    assert nothing is None
    assert warning.endswith(
        "step-000008 is not resumed: `data.rows` was 50 and is 49; "
        "`model.digest` was aaaaaaaaaaaa… and is bbbbbbbbbbbb…."
    )
    assert search(LINEAGE, 3)[1][0].endswith("`train.steps` is only 3.")
