"""S3-compatible storage. Its address, region and credentials come from AWS's usual variables, files and roles."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus
from pathlib import Path
from typing import Any, Protocol
from urllib.parse import urlsplit

from reprise.artifacts.errors import InputError, TransientError
from reprise.artifacts.faults import service_error, status_of
from reprise.artifacts.files.atomic import replacing

_MARK = ".reprise"
_PART_BYTES = 16 << 20
_TRIES = 6
# Huawei's OBS, Alibaba's OSS and Tencent's COS take the bucket only in the host's name, which also has the region.
_VIRTUAL_HOSTED = re.compile(
    r"obs\.([\w-]+)\.myhuaweicloud\.(?:com|eu)"
    r"|(?:s3\.)?oss-([\w-]+?)(?:-internal)?\.aliyuncs\.com"
    r"|cos\.([\w-]+)\.myqcloud\.com"
)
_ADVICE = (
    "The bucket must exist, and the worker needs credentials, such as AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, "
    "that may put and get objects there. Storage that is not Amazon's needs AWS_ENDPOINT_URL."
)


class RemoteFolder(Protocol):
    """Where an export is kept outside the workspace."""

    uri: str

    def size_of(self, name: str) -> int | None: ...

    def read(self, name: str) -> bytes | None: ...

    def put(self, file: Path, name: str) -> None: ...

    def get(self, name: str, file: Path) -> None: ...


class ObjectStore:
    """A folder of a bucket. It lists nothing, so it needs only the rights to put and to get."""

    def __init__(self, uri: str) -> None:
        from boto3.s3.transfer import TransferConfig

        self.uri = uri.rstrip("/")
        self._bucket, _, self._folder = self.uri.removeprefix("s3://").partition("/")
        self._parts = TransferConfig(multipart_threshold=_PART_BYTES, multipart_chunksize=_PART_BYTES)
        with self._errors():
            self._client = _client()

    def require_writable(self) -> None:
        with self._errors():
            self._client.put_object(**self._place(_MARK), Body=b"Reprise writes exports and manifests here.\n")
        if self.read(_MARK) is None:
            raise InputError(f"Cannot use {self.uri}: what is written there may not be read. {_ADVICE}")

    def size_of(self, name: str) -> int | None:
        with self._errors(), _ignoring_absence():
            return self._client.head_object(**self._place(name))["ContentLength"]
        return None

    def read(self, name: str) -> bytes | None:
        with self._errors(), _ignoring_absence():
            return self._client.get_object(**self._place(name))["Body"].read()
        return None

    def put(self, file: Path, name: str) -> None:
        with self._errors():
            self._client.upload_file(str(file), **self._place(name), Config=self._parts)
        if self.size_of(name) != file.stat().st_size:
            raise TransientError(f"{self.uri}/{name} did not arrive whole.")

    def get(self, name: str, file: Path) -> None:
        with self._errors(), replacing(file) as draft:
            self._client.download_file(**self._place(name), Filename=str(draft), Config=self._parts)

    def _place(self, name: str) -> dict[str, str]:
        return {"Bucket": self._bucket, "Key": f"{self._folder}/{name}" if self._folder else name}

    @contextmanager
    def _errors(self) -> Iterator[None]:
        from boto3.exceptions import Boto3Error
        from botocore.exceptions import BotoCoreError, ClientError

        try:
            yield
        except (Boto3Error, BotoCoreError, ClientError, ValueError) as error:
            raise service_error(f"Cannot use {self.uri}: {str(error).rstrip('.')}.", error, _ADVICE) from None


@contextmanager
def _ignoring_absence() -> Iterator[None]:
    """To those who may not list a bucket, S3 denies access to an object that is missing."""
    from botocore.exceptions import ClientError

    try:
        yield
    except ClientError as error:
        is_denied = error.response["Error"].get("Code") in ("AccessDenied", "403")  # a reply to HEAD has no more
        if not is_denied and status_of(error) != HTTPStatus.NOT_FOUND:
            raise


def _client() -> Any:
    import boto3
    from botocore.config import Config

    session = boto3.Session(region_name=os.environ.get("AWS_REGION") or None)  # it reads only AWS_DEFAULT_REGION itself
    settings = Config(
        connect_timeout=10,
        read_timeout=60,
        retries={"total_max_attempts": _TRIES, "mode": "legacy"},  # the only mode that also repeats after a 429
        # By default, uploads carry a trailing checksum that only Amazon's own servers are sure to take.
        request_checksum_calculation="when_required",
        response_checksum_validation="when_required",
    )
    client = session.client("s3", config=settings)
    if not (host := _VIRTUAL_HOSTED.fullmatch(urlsplit(client.meta.endpoint_url).hostname or "")):
        return client
    own = Config(s3={"addressing_style": "virtual"}, region_name=next(filter(None, host.groups())))
    return session.client("s3", config=settings.merge(own))
