"""`model.chat_template`: a model folder that has the user's chat template in place of its own.

All that follows reads the template from that folder, so training, evaluation and the export cannot disagree.
"""

import json
from contextlib import suppress
from pathlib import Path

from reprise.artifacts.errors import InputError
from reprise.artifacts.files.atomic import read_text, write_text
from reprise.artifacts.files.digests import digest_of
from reprise.artifacts.files.model_files import INDEX, read_json, side_files, weight_files

_TEMPLATE, _TOKENIZER_CONFIG = "chat_template.jinja", "tokenizer_config.json"


def read_chat_template(file: str) -> str:
    """Raises InputError unless the file holds a template."""
    text = read_text(Path(file))
    if "messages" not in text or "{{" not in text:
        raise InputError(f"{file} does not render `messages`. Set `model.chat_template` to a Jinja template's file.")
    return text


def with_chat_template(model: Path, file: str | None, cache: Path) -> Path:
    """A folder under `cache` that links to the model's files, or the model itself if it needs no other template."""
    if file is None:
        return model
    template = read_chat_template(file)
    others = [each for each in side_files(model) if "chat_template" in str(each.relative_to(model))]
    if others == [model / _TEMPLATE] and read_text(others[0]) == template:
        return model
    written = {_TEMPLATE: template}
    if (model / _TOKENIZER_CONFIG).is_file():  # some programs would prefer the template that is in it
        settings = {key: each for key, each in read_json(model / _TOKENIZER_CONFIG).items() if key != "chat_template"}
        written[_TOKENIZER_CONFIG] = json.dumps(settings, indent=2)
    files = {model / "config.json", model / INDEX, *weight_files(model), *side_files(model)} - {*others}
    linked = sorted(str(each.relative_to(model)) for each in files if each.is_file() and each.name not in written)
    folder = cache / digest_of([str(model), linked, written])[:16]
    for name, text in written.items():
        if not (folder / name).exists():
            write_text(folder / name, text)
    for name in linked:
        (folder / name).parent.mkdir(exist_ok=True)
        with suppress(FileExistsError):
            (folder / name).symlink_to(model / name)
    return folder
