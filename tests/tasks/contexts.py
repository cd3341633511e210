from reprise.artifacts.tracking.journal import Tracker
from reprise.tasks.base.context import Context
from reprise.tasks.base.prefect_ui import ArtifactPublisher
from tests.engine_pytest import ROOT


def without_servers(workspace, run):
    """Enough for what a stage does before it reports."""
    tracked = Tracker(run.folder).pipeline_run
    return Context(
        workspace, run, ROOT / "src", mlflow=None, pipeline_run=tracked, publisher=ArtifactPublisher(), notices=None
    )
