import json
import shutil

import pytest

from reprise.tasks.evaluate import Candidate

pytestmark = pytest.mark.integration  # the tiny models come from the engine environment


@pytest.mark.parametrize(
    ("file", "content", "mismatch"),
    [
        ("README.md", "A copy", None),
        ("chat_template.jinja", "{{ messages[0].content }}", "chat template"),
        ("generation_config.json", json.dumps({"eos_token_id": [1, 2]}), "stop token"),
    ],
)
def test_a_model_is_not_scored_with_the_prompts_or_stops_of_another(tmp_path, tiny_models, file, content, mismatch):
    model = shutil.copytree(tiny_models / "qwen3", tmp_path / "model")
    (model / file).write_text(content)
    assert Candidate(model, "").mismatch(tiny_models / "qwen3") == mismatch
