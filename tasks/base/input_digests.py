"""Digests of the user's own files, by which a later command tells whether they are still those that a run read."""

from collections.abc import Mapping
from pathlib import Path

from reprise.artifacts.data.readers.locating import locate_files
from reprise.artifacts.files.atomic import files_under
from reprise.artifacts.files.chat_template import read_chat_template
from reprise.artifacts.files.digests import digest_of
from reprise.artifacts.files.model_files import locate_model, model_digest
from reprise.artifacts.recipe.sections.data import BUILT_IN_PREFIX, HUB_PREFIX, Source
from reprise.artifacts.store.runs import RunRecord
from reprise.artifacts.store.workspace import Workspace
from reprise.tasks.base.user_functions import UserFunctions, functions_digest

DATA = "the data"


def input_digests(workspace: Workspace, record: RunRecord) -> dict[str, str]:
    recipe, digests = record.recipe, workspace.digests
    sources = [each for each in recipe.sources if not each.path.startswith((BUILT_IN_PREFIX, HUB_PREFIX))]
    if record.kind == "evaluate":
        sources = [each for each in sources if each in recipe.eval.sets]
    folders = [str(path) for path in (recipe.model.path, record.subject) if path and Path(path).is_absolute()]
    functions = [UserFunctions(each) for each in recipe.each_phase().values()]
    template = recipe.model.chat_template
    return {
        DATA: digest_of([sorted(map(digests.of, _files(source, record))) for source in sources]),
        "the model": digest_of([model_digest(locate_model(folder), digests) for folder in folders]),
        **({"the chat template": digest_of(read_chat_template(template))} if template else {}),
        "your own functions": functions_digest(functions),
    }


def _files(source: Source, record: RunRecord) -> list[Path]:
    if snapshot := record.snapshots.get(source.selection):
        return files_under(snapshot) or [snapshot]
    return locate_files(source).files


def changed_inputs(workspace: Workspace, record: RunRecord, earlier: Mapping[str, str]) -> list[str]:
    """Names those of the `earlier` digests that no longer hold."""
    now = input_digests(workspace, record) if earlier else {}  # else it has read nothing yet
    return [name for name, digest in earlier.items() if now.get(name) != digest]
