"""`model.chat_template` reaches the prompts, the fingerprints and the export, and leaves the model's files alone."""

import json

import pytest
from transformers import PreTrainedTokenizerFast

from reprise.artifacts.data.tokens.prompts import read_prompts
from reprise.artifacts.errors import InputError
from reprise.artifacts.files.chat_template import with_chat_template
from reprise.artifacts.files.model_files import copy_all_but_weights
from reprise.tasks.base.input_digests import input_digests
from reprise.tasks.base.series import series_digests_of
from reprise.tasks.evaluate import Candidate
from tests.descriptions import describe
from tests.tasks.test_stages import check, new_project, train

OWN = "{% for m in messages %}<{{ m.role }}> 5 {{ m.content }} <end> {% endfor %}<assistant>"
KEY = "model.chat_template=own.jinja"


@pytest.fixture
def folder(tmp_path, tiny_models):
    folder = new_project(tmp_path, tiny_models)
    (folder / "own.jinja").write_text(OWN)
    return folder


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def test_prompts_and_the_base_model_have_the_template(folder):
    before = contents(folder / "model")
    stage = check(folder, KEY)
    inputs = stage.produce()
    reference = PreTrainedTokenizerFast.from_pretrained(folder / "model", chat_template=OWN)
    for prompts, number in [(inputs.train, 10), (inputs.eval[0], 60)]:
        expected = reference.apply_chat_template([{"role": "user", "content": f"say {number}"}]).input_ids
        assert list(read_prompts(stage.folder / prompts.file)[0].token_ids) == expected
    assert Candidate.at(str(folder / "model"), stage.context) == (inputs.model.folder, inputs.model.digest)
    assert contents(folder / "model") == before


def test_the_lineage_follows_the_text_of_the_file_and_not_its_name(folder):
    def identities(*overrides):
        stage = train(folder, *overrides)
        workspace, run = stage.context.workspace, stage.context.run
        return stage.lineage, input_digests(workspace, run.record), series_digests_of(workspace, run)

    first = identities(KEY)
    (folder / "copy.jinja").write_text(OWN)
    assert identities("model.chat_template=copy.jinja")[0] == first[0] != identities()[0]
    # No prompt shows this change. A later turn would.
    (folder / "own.jinja").write_text(OWN + "{% if tools %} 6{% endif %}")
    assert all(new != old for new, old in zip(identities(KEY), first, strict=True))


def test_an_export_has_no_other_template_and_needs_no_new_folder(tmp_path):
    model, export, file = describe(tmp_path / "model", {}), tmp_path / "export", tmp_path / "own.jinja"
    (model / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<end>", "chat_template": "ORIGINAL"}))
    (model / "chat_template.json").write_text(json.dumps({"chat_template": "ORIGINAL"}))
    (model / "additional_chat_templates").mkdir()
    (model / "additional_chat_templates/tool_use.jinja").write_text("ORIGINAL")
    file.write_text(OWN)
    copy_all_but_weights(with_chat_template(model, str(file), tmp_path / "cache"), export)
    tokenizer = PreTrainedTokenizerFast.from_pretrained(export)
    assert (tokenizer.chat_template, tokenizer.eos_token) == (OWN, "<end>")
    assert not any(b"ORIGINAL" in content for content in contents(export).values())
    assert with_chat_template(export, str(file), tmp_path / "cache") == export


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "Cannot read .*own.jinja"),
        (b"", "own.jinja does not render `messages`"),
        (OWN.encode("utf-16"), "not UTF-8"),
        (b"\n{{ messages }}{% endfor %}", "chat template fails: .*endfor"),
    ],
)
def test_a_bad_file_is_refused(folder, content, message):
    (folder / "own.jinja").unlink()
    if content is not None:
        (folder / "own.jinja").write_bytes(content)
    with pytest.raises(InputError, match=message):
        check(folder, KEY).produce()
