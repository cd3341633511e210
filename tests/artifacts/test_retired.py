import json
import re

import pytest
import yaml

from reprise.artifacts.errors import InputError
from reprise.artifacts.formats.parity import Margins, Terms
from reprise.artifacts.recipe.keys import flatten
from reprise.artifacts.recipe.retired import RETIRED
from reprise.artifacts.store.runs import RunRecord
from reprise.flows.recipe_files import read_recipe

each_retired = pytest.mark.parametrize("retired", RETIRED, ids=lambda each: each.key)


def nested(retired):
    settings = retired.values[0] if retired.values else "any"
    for name in reversed(retired.key.split(".")):
        settings = {name: [{"name": "math", **settings}] if name == "parts" else settings}
    return settings


@each_retired
def test_a_recipe_that_names_it_is_told_what_to_do(retired, tmp_path):
    (tmp_path / "recipe.yaml").write_text(yaml.safe_dump({"extends": "demo", **nested(retired)}))
    overrides = [f"{key}={value}" for key, value in flatten(nested(retired)).items()]
    for recipe, changes in [("recipe.yaml", []), ("demo", overrides)]:
        with pytest.raises(InputError) as refusal:
            read_recipe(recipe, changes, tmp_path)
        assert retired.advice in str(refusal.value)


@each_retired
def test_a_stored_run_that_names_it_opens_with_todays_default(retired, tmp_path):
    stored = json.loads(RunRecord(recipe=read_recipe("demo", [], tmp_path)).model_dump_json())
    ((section, old),) = nested(retired).items()
    stored["recipe"][section] = (stored["recipe"][section] if section != "reward" else {}) | old
    stored["recipe"]["phases"][-1][section] = stored["recipe"]["phases"][-1].get(section, {}) | old
    (tmp_path / "run.json").write_text(json.dumps(stored))
    recipe = RunRecord.read(tmp_path / "run.json").recipe.resolved()
    keys = {re.sub(r"^phases\.\d+\.|\.\d+", "", key): value for key, value in flatten(recipe.model_dump()).items()}
    if retired.values:
        assert keys[retired.key] not in retired.values
    else:
        assert retired.key not in keys


def test_the_recipes_of_a_stored_comparison_open_without_it(tmp_path):
    terms = Terms(margins=Margins(), recipes=(read_recipe("demo", [], tmp_path),))
    stored = terms.model_dump(mode="json")
    stored["recipes"][0]["alarms"]["stop"] = True
    (tmp_path / "terms.json").write_text(json.dumps(stored))
    assert Terms.read(tmp_path / "terms.json") == terms
