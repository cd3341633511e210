"""S3-compatible storage. Its address and credentials come from AWS's usual variables."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pyarrow import fs

from reprise.artifacts.errors import InputError, TransientError
from reprise.artifacts.files.atomic import replacing

_CHUNK_BYTES = 16 << 20
_TRANSIENT = ("NETWORK_CONNECTION", "SLOW_DOWN", "SERVICE_UNAVAILABLE", "INTERNAL_FAILURE", "TIMEOUT", "HTTP status 5")


class ObjectStore:
    """A folder of a bucket."""

    def __init__(self, uri: str) -> None:
        self.uri = uri.rstrip("/")
        self._root = self.uri.removeprefix("s3://")
        variable = os.environ.get
        endpoint = variable("AWS_ENDPOINT_URL_S3") or variable("AWS_ENDPOINT_URL")
        if endpoint or variable("AWS_ACCESS_KEY_ID"):  # else the machine's own role is the way in
            os.environ.setdefault("AWS_EC2_METADATA_DISABLED", "true")
        self._files = fs.S3FileSystem(
            endpoint_override=endpoint,
            region=variable("AWS_REGION") or variable("AWS_DEFAULT_REGION") or "us-east-1",
            connect_timeout=10,
            request_timeout=60,
            retry_strategy=fs.AwsStandardS3RetryStrategy(max_attempts=2),
        )

    def require_writable(self) -> None:
        with self._errors(), self._files.open_output_stream(f"{self._root}/.reprise") as mark:
            mark.write(b"Reprise writes exports and manifests here.\n")

    def size_of(self, name: str) -> int | None:
        with self._errors():
            return self._files.get_file_info(f"{self._root}/{name}").size

    def read(self, name: str) -> bytes | None:
        if self.size_of(name) is None:
            return None
        with self._errors(), self._files.open_input_stream(f"{self._root}/{name}", compression=None) as file:
            return file.read()

    def put(self, file: Path, name: str) -> None:
        with self._errors():
            self._copy(fs.LocalFileSystem(), str(file), self._files, f"{self._root}/{name}")
        if self.size_of(name) != file.stat().st_size:
            raise TransientError(f"{self.uri}/{name} did not arrive whole.")

    def get(self, name: str, file: Path) -> None:
        with self._errors(), replacing(file) as draft:
            self._copy(self._files, f"{self._root}/{name}", fs.LocalFileSystem(), str(draft))

    @staticmethod
    def _copy(source: fs.FileSystem, name: str, target: fs.FileSystem, copy: str) -> None:
        fs.copy_files(name, copy, source_filesystem=source, destination_filesystem=target, chunk_size=_CHUNK_BYTES)

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if any(sign in str(error) for sign in _TRANSIENT):
                raise TransientError(f"The storage of {self.uri} did not respond: {error}") from None
            raise InputError(
                f"Cannot use {self.uri}: {error}. The bucket must exist, and the worker needs AWS_ACCESS_KEY_ID and "
                "AWS_SECRET_ACCESS_KEY, and AWS_ENDPOINT_URL for storage that is not Amazon's."
            ) from None
