"""A Ray cluster that somebody else runs. Reprise only ever stops its own run's jobs there."""

import os
import re
from pathlib import Path

from reprise.artifacts.errors import EngineError, InputError
from reprise.artifacts.files.atomic import read_text
from reprise.artifacts.files.documents import Document
from reprise.artifacts.redaction import hide_values
from reprise.engines.pools.jobs_api import JobsApi, TokenRefused
from reprise.engines.pools.remote import RemotePool

RECORD = "existing.json"
_TOKEN_VARIABLE, _FILE_VARIABLE = "RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH"
_FIRST_ANSWER_SECONDS = 10


class _Visit(Document):
    address: str
    token_file: str | None
    run: str

    def api(self) -> JobsApi:
        return JobsApi(self.address, read_token(self.token_file), run=self.run)


def read_token(token_file: str | None) -> str | None:
    """None for a cluster that wants none."""
    source, token = _TOKEN_VARIABLE, os.environ.get(_TOKEN_VARIABLE)
    if file := token_file or (None if token else os.environ.get(_FILE_VARIABLE)):
        source, token = file, read_text(Path(os.path.expanduser(file)))  # noqa: PTH111 (Path's raises on ~nobody)
    elif not token:
        return None
    if not re.fullmatch(r"[!-~]+", token.strip()):  # else the HTTP client's error would quote it
        raise InputError(f"{source} does not hold a token of Ray's, which is one word. Put only the token there.")
    hide_values([token])
    return token.strip()


def release_existing(folder: Path) -> bool:
    """Stops the jobs of the run that the folder records. Tells whether it had any."""
    if not (folder / RECORD).exists():
        return False
    api = _Visit.read(folder / RECORD).api()
    api.end(jobs := api.live_jobs())
    (folder / RECORD).unlink()
    return bool(jobs)


class ExistingPool(RemotePool):
    def _take(self) -> None:
        visit = _Visit(address=self._settings.address or "", token_file=self._settings.token_file, run=self._run)
        self._api = visit.api()
        self._api.patience = min(_FIRST_ANSWER_SECONDS, self._settings.timeout_seconds)
        try:
            self._api.live_jobs()
        except TokenRefused as error:
            raise InputError(
                f"{error} Put the cluster's token in `pool.token_file` or {_TOKEN_VARIABLE}, or set neither if it "
                "has none."
            ) from None
        except EngineError as error:
            raise type(error)(f"{error}. Check `pool.address`, which is that of Ray's dashboard.") from None
        record = self._folder / RECORD
        if record.exists() and _Visit.read(record).address != visit.address:
            try:
                release_existing(self._folder)
            except (EngineError, InputError) as error:
                self._logger.log_warning(f"the run may still have a job on its earlier cluster. {error}")
        visit.write(record)

    def _awaited(self) -> str | None:
        return self._demand.shortage(self._api.live_nodes())

    def _release(self) -> None:
        release_existing(self._folder)
