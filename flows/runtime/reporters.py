"""The threads that keep MLflow, Prefect's page and the webhook up to date while a run goes on."""

import time
from functools import partial
from pathlib import Path

from prefect import get_client

from reprise.artifacts.store.workspace import Workspace
from reprise.artifacts.tracking.background import BackgroundSender
from reprise.artifacts.tracking.journal import Journal
from reprise.artifacts.tracking.server import JournalSender, MlflowServer
from reprise.artifacts.tracking.webhook import WebhookOutbox
from reprise.flows.runtime.cancellation import CANCELS, Interruptions
from reprise.flows.runtime.outbox import OutboxEntry
from reprise.flows.servers.local import MLFLOW, Services
from reprise.tasks.base.prefect_ui import ArtifactPublisher, log_warning

_FLUSH_SECONDS = 30


class Reporters:
    def __init__(
        self, workspace: Workspace, run_folder: Path, entry: OutboxEntry, interruptions: Interruptions
    ) -> None:
        self.mlflow = MlflowServer.from_environment()
        self.mlflow.is_own = Services(workspace).serves(MLFLOW, self.mlflow.uri.rstrip("/"))
        self.notices = WebhookOutbox(workspace.notices, run_folder.name)
        self.publisher = ArtifactPublisher(lambda: self._to_prefect.wake())
        self._entry = entry
        self._interruptions = interruptions
        self._sender = JournalSender(Journal(run_folder), self.mlflow, partial(log_warning, "mlflow"))

    def __enter__(self) -> "Reporters":
        self._prefect = get_client(sync_client=True)
        self._to_mlflow = BackgroundSender("MLflow", self._sender.send, partial(log_warning, "mlflow"))
        self._to_prefect = BackgroundSender("Prefect", self._sync_with_prefect, partial(log_warning, "prefect"))
        to_webhook = partial(self.notices.send, partial(log_warning, "webhook"))
        self._to_webhook = BackgroundSender("The webhook", to_webhook, partial(log_warning, "webhook"))
        return self

    def __exit__(self, *_: object) -> None:
        # MLflow first, since the page links to its run.
        senders, deadline = [self._to_mlflow, self._to_webhook, self._to_prefect], time.monotonic() + _FLUSH_SECONDS
        self._to_webhook.wake()
        delivered = [sender.flush(deadline - time.monotonic()) for sender in senders]
        for sender in senders:
            sender.close()
        if all(delivered):
            self._entry.is_delivered = True
        else:
            self._entry.artifacts = self.publisher.wanted
            self._entry.save()
            log_warning(
                "run", "MLflow, Prefect or the webhook is not up to date yet. A background process keeps trying"
            )

    def wake(self) -> None:
        self._to_mlflow.wake()

    def _sync_with_prefect(self) -> None:
        if self._prefect.read_flow_run(self._entry.flow_run).state_type in CANCELS:
            self._interruptions.cancel()
        self.publisher.link_to_mlflow(self.mlflow.page_of(self._entry.run))
        self.publisher.send(self._prefect, self._entry.flow_run)
