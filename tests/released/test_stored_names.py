"""Fields that the code has renamed are read and written under the names that releases stored."""

import json

import pytest

from reprise.artifacts.files.documents import read_table
from reprise.artifacts.formats.jobs import TrainJob
from reprise.artifacts.formats.rollouts import TRAINED, from_table, to_table
from reprise.artifacts.recipe.keys import flatten
from reprise.artifacts.recipe.retired import without_retired
from reprise.artifacts.store.runs import RECORD, RunRecord
from tests.released.workspaces import ARCHIVES, run_on, unpack


@pytest.fixture(params=ARCHIVES, ids=lambda archive: archive.name)
def folder(request, tmp_path):
    return run_on(unpack(request.param, tmp_path), "megatron").folder


def rewritten(kind, stored, file):
    file.write_text(json.dumps(stored))
    (document := kind.read(file)).write(file)
    return document, flatten(json.loads(file.read_text()))


def test_a_record_is_written_back_with_all_that_it_had(folder):
    stored = json.loads((folder / RECORD).read_text()) | {"essence": {"the recipe": "abc"}}
    record, written = rewritten(RunRecord, stored, folder / RECORD)
    assert record.series_digests == {"the recipe": "abc"}
    assert flatten(stored | {"recipe": without_retired(stored["recipe"])}).items() <= written.items()


def test_a_train_job_is_written_back_with_all_that_it_had(folder):
    recipe = json.loads((folder / RECORD).read_text())["recipe"]
    shared = {name: recipe[name] for name in ("pool", "rollout", "reward", "recovery")}
    shared |= {"format": 1, "output": "/out", "context_tokens": 64, "precision": "float32"}
    shared["model"] = {"folder": "/model", "digest": "abc", "stop_ids": [2]}
    task = {"name": "task", "file": "/requests.parquet", "answers": "/responses.parquet", "baseline": None}
    sets = [task | {"samples": 1, "temperature": 0.0, "top_p": 1.0, "top_k": None}]
    stored = shared | {name: recipe[name] for name in ("seed", "algorithm", "train", "placement", "alarms")}
    stored |= {
        "prompts": "/train.parquet",
        "checkup": {"every": 5, "sets": {"test": "/test.parquet"}, "max_new_tokens": 8},
        "lineage": {"seed": 0},
        "resume_from": None,
        "baselines": {"float32": shared | {"export": "/model", "sets": sets, "tasks": [task], "max_new_tokens": 8}},
    }
    job, written = rewritten(TrainJob, stored, folder / "job.json")
    assert (job.periodic_eval.every, job.baselines["float32"].sets[0].responses.name) == (5, "responses.parquet")
    assert flatten(without_retired(json.loads(json.dumps(stored)))).items() <= written.items()


def test_samples_are_written_back_with_the_columns_that_they_had(folder):
    stored = read_table(next(folder.glob(f"train/*/{TRAINED}/*.parquet")))
    masks = [[row] for row in range(len(stored))]  # these runs had no episodes, so their own are empty
    stored = stored.drop_columns("inserted").append_column("inserted", [masks])
    samples = from_table(stored)
    assert [sample.masked_positions for sample in samples] == masks
    assert to_table(samples).select(stored.column_names).to_pylist() == stored.to_pylist()
