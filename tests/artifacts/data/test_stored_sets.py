"""What the check stage stores of supervised and validation sets."""

import pytest

from reprise.artifacts.data.tokens.prompts import read_prompts
from reprise.artifacts.store.runs import Run, RunRecord
from reprise.artifacts.store.workspace import Workspace
from reprise.flows.recipe_files import read_recipe
from reprise.tasks.check import Check
from tests.files import write_rows
from tests.flows.user import User
from tests.tasks.contexts import without_servers

pytestmark = pytest.mark.integration


def test_responses_are_stored_digested_and_held_to_the_context(tmp_path, tiny_models):
    folder = User(tmp_path, tiny_models / "llama").folder

    def checked(response, *overrides):
        rows = [{"prompt": f"{n} say {n}", "answer": n % 2, "response": response} for n in range(60)]
        write_rows(folder / "shown.jsonl", [*rows, {"prompt": "1", "answer": 1, "response": "1 " * 300}])
        sources = ["data.train.path=shown.jsonl", "validation.sets=[{path: shown.jsonl, share: 0.2}]"]
        recipe = read_recipe("recipe.yaml", [*sources, *overrides], folder)
        stage = Check(without_servers(Workspace(folder), Run(folder / "run", RunRecord(recipe=recipe))))
        inputs = stage.produce()
        return inputs, [list(read_prompts(stage.folder / each.file)) for each in inputs.sets]

    inputs, (train, validation, held_out) = checked("1 2", "algorithm.name=sft")
    assert {(tuple(each.response_ids), tuple(each.loss_mask)) for each in train + validation} == {
        ((7, 8, 1), (1, 1, 1))
    }
    assert sorted(each.row for each in train + validation) == list(range(60)) and not held_out[0].response_ids
    assert (inputs.validation[0].file, inputs.train.longest_example) == ("validation/shown.parquet", 9)
    assert sum(inputs.train.labels.values()) == len(train)
    assert len(inputs.warnings) == 1 and "the model's context of 256" in inputs.warnings[0]
    assert checked("2 1", "algorithm.name=sft")[0].train.digest != inputs.train.digest
    assert not checked("1 2")[1][1][0].response_ids
