"""The `existing` pool: a Ray cluster that somebody else runs. Reprise only ever stops its own run's jobs there."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from urllib.parse import urlsplit

from reprise.artifacts.errors import EngineError, InputError
from reprise.artifacts.files.atomic import read_text
from reprise.artifacts.files.documents import Document
from reprise.artifacts.formats.outputs import Environment
from reprise.artifacts.recipe.schema import Recipe
from reprise.artifacts.recipe.sections.image import Image
from reprise.artifacts.recipe.sections.pool import Pool
from reprise.artifacts.redaction import hide_values
from reprise.engines.accelerators.base import Accelerator
from reprise.engines.images.containerfile import PYTHON
from reprise.engines.images.spec import spec_of
from reprise.engines.pools.base import require_only
from reprise.engines.pools.jobs_api import JobsApi, TokenRefused
from reprise.engines.pools.remote import RemotePool, Wait
from reprise.engines.system.processes import LOOPBACK

_RECORD = "existing.json"
_TOKEN_VARIABLE, _FILE_VARIABLE = "RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH"


class _Connection(Document):
    """The record of where a run has submitted jobs, from which another process can stop them. It holds no token."""

    address: str
    token_file: str | None
    run: str

    def api(self) -> JobsApi:
        is_here = urlsplit(self.address).hostname in ("localhost", LOOPBACK)  # as with a forwarded port
        direct = is_here and self.address.startswith("http:")
        return JobsApi(self.address, _read_token(self.token_file), run=self.run, direct=direct)

    def answering_api(self) -> JobsApi:
        try:
            (api := self.api()).live_jobs()
        except TokenRefused as error:
            raise InputError(
                f"{error} Put the cluster's token in `pool.token_file` or {_TOKEN_VARIABLE}, or set neither if it "
                "has none."
            ) from None
        except EngineError as error:
            raise type(error)(f"{error} Check `pool.address`, which is that of Ray's dashboard.") from None
        return api


class ExistingPool(RemotePool):
    kind = "existing"
    own_keys = ("address", "token_file")
    is_managed = False

    @classmethod
    def require_settings(cls, pool: Pool, accelerator: Accelerator) -> None:
        if pool.address is None:
            raise InputError("An `existing` pool needs `pool.address`: that of Ray's dashboard, as http://HEAD:8265.")

    @classmethod
    def require_credentials(cls, pool: Pool) -> None:
        _read_token(pool.token_file)

    @classmethod
    def require_access(cls, recipe: Recipe, workspace: Path) -> None:
        _Connection(address=recipe.pool.address or "", token_file=recipe.pool.token_file, run="").answering_api()

    @classmethod
    def require_image(cls, image: Image) -> None:
        require_only(image, ["python"], "the nodes of an existing pool have their environment already")

    @classmethod
    def environment(cls, recipe: Recipe, images: Path, log: Path, log_info: Callable[[str], None]) -> Environment:
        return Environment(digest=spec_of(recipe).digest, python=Path(recipe.image.python or PYTHON), built=False)

    @classmethod
    def release(cls, folder: Path) -> bool:
        if not (folder / _RECORD).exists():
            return False
        api = _Connection.read(folder / _RECORD).api()
        api.end(jobs := api.live_jobs())
        (folder / _RECORD).unlink()
        return bool(jobs)

    def _acquire(self) -> None:
        settings, record = self._settings, self._folder / _RECORD
        connection = _Connection(address=settings.address or "", token_file=settings.token_file, run=self._run)
        self._api = connection.answering_api()
        if record.exists() and _Connection.read(record).address != connection.address:
            try:
                self.release(self._folder)
            except (EngineError, InputError) as error:
                self._logger.log_warning(f"the run may still have a job on its earlier cluster. {error}")
        connection.write(record)

    def _waiting_for(self) -> Wait | None:
        shortage = self._demand.shortage(self._api.live_nodes())
        return Wait(shortage) if shortage else None


def _read_token(token_file: str | None) -> str | None:
    """Ray's authentication token, or None if the user has given none."""
    source, token = _TOKEN_VARIABLE, os.environ.get(_TOKEN_VARIABLE)
    if file := token_file or (None if token else os.environ.get(_FILE_VARIABLE)):
        source, token = file, read_text(Path(os.path.expanduser(file)))  # noqa: PTH111 (Path's raises on ~nobody)
    elif not token:
        return None
    if not re.fullmatch(r"[!-~]+", token.strip()):  # else the HTTP client's error would quote it
        raise InputError(f"{source} does not hold a token of Ray's, which is one word. Put only the token there.")
    hide_values([token])
    return token.strip()
