import shutil

from reprise.artifacts.formats.checkpoints import (
    Checkpoints,
    CheckpointState,
    Health,
    History,
    Probe,
    newest_checkpoint,
)

LINEAGE = {"model.digest": "a" * 64, "data.rows": 50}


def save(folder, step, lineage=LINEAGE, keep=2, health=None, is_last=False):
    checkpoints = Checkpoints(folder)
    draft = checkpoints.begin()
    (draft / "shard").write_text("weights")
    probe, history = Probe(token_ids=[1], logprobs=[]), History(health=health)
    state = CheckpointState(step=step, lineage=lineage, precision="float32", probe=probe, checksums={}, history=history)
    checkpoints.commit(draft, state, keep, is_last)
    return checkpoints.folder(step)


def on_disk(folder):
    return sorted(Checkpoints(folder).root.iterdir())


def test_only_the_newest_stay(tmp_path):
    saved = [save(tmp_path, step) for step in (9, 10, 11)]
    assert on_disk(tmp_path) == saved[1:]


def test_the_last_good_one_outlasts_any_number_of_saves_and_goes_only_when_the_run_ends_well(tmp_path):
    def steps():
        return [each.state.step for each in Checkpoints(tmp_path).survey()[0]]

    for step in range(1, 41):  # each is known to be good 4 steps later, until step 20
        save(tmp_path, step, keep=1, health=Health(good_step=min(max(0, step - 4), 20)))
        assert len(steps()) <= 3
    assert steps() == [19, 22, 40]
    save(tmp_path, 41, keep=1, health=Health(good_step=20, is_falling=True), is_last=True)
    assert steps() == [19, 22, 41]
    save(tmp_path, 42, keep=1, health=Health(good_step=38), is_last=True)
    assert steps() == [42]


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
