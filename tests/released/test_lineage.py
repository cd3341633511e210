"""A stored checkpoint resumes only if today's code finds the lineage that its release found."""

import pytest

from reprise.artifacts.formats.checkpoints import Checkpoints
from reprise.artifacts.formats.outputs import Environment
from reprise.tasks.base.context import Result
from reprise.tasks.check import Check
from reprise.tasks.pool import Pool
from reprise.tasks.train import Train
from tests.flows.records import stage_folder
from tests.released.workspaces import ARCHIVES, BACKENDS, run_on, unpack
from tests.tasks.contexts import without_servers

pytestmark = pytest.mark.integration


@pytest.mark.parametrize("archive", ARCHIVES, ids=lambda archive: archive.name)
@pytest.mark.parametrize("backend", BACKENDS)
def test_a_stored_checkpoint_has_todays_lineage(archive, backend, tmp_path):
    workspace = unpack(archive, tmp_path)
    run = run_on(workspace, backend)
    (checkpoint,), _ = Checkpoints(stage_folder(run.summary(), "train")).survey()
    check = Check(without_servers(workspace, run))
    pool = Pool(check.context, Environment(digest="image", python=tmp_path / "python", built=False))
    train = Train(check.context, pool, Result(check.produce(), check.folder, digest=""))
    assert checkpoint.state.differences(train.lineage) == []
    assert checkpoint.state.differences(train.lineage | {"seed": 1})
