"""Digests of the user's files that a run reads, by which a later command tells whether it asks for the same."""

from pathlib import Path

from reprise.artifacts.data.readers.locating import locate_files
from reprise.artifacts.files.atomic import files_under
from reprise.artifacts.files.digests import digest_of
from reprise.artifacts.files.model_files import locate_model, model_digest
from reprise.artifacts.recipe.data import BUILT_IN_PREFIX, HUB_PREFIX, Source
from reprise.artifacts.store.runs import RunRecord
from reprise.artifacts.store.workspace import Workspace
from reprise.tasks.base.user_functions import UserFunctions, functions_digest

DATA = "the data"


def input_digests(workspace: Workspace, record: RunRecord) -> dict[str, str]:
    """What is on the hub goes by its name, which the recipe has."""
    recipe, digests = record.recipe, workspace.digests
    sources = [each for each in recipe.sources if not each.path.startswith((BUILT_IN_PREFIX, HUB_PREFIX))]
    if record.kind == "evaluate":
        sources = [each for each in sources if each in recipe.eval.sets]
    folders = [str(path) for path in (recipe.model.path, record.subject) if path and Path(path).is_absolute()]
    functions = [UserFunctions(each) for each in recipe.each_phase().values()]
    return {
        DATA: digest_of([sorted(map(digests.of, _files(source, record))) for source in sources]),
        "the model": digest_of([model_digest(locate_model(folder), digests) for folder in folders]),
        "your own functions": functions_digest(functions),
    }


def _files(source: Source, record: RunRecord) -> list[Path]:
    if snapshot := record.snapshots.get(source.selection):
        return files_under(snapshot) or [snapshot]
    return locate_files(source).files
