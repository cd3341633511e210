"""Reading and writing the stored formats: JSON documents, logs of them, and Parquet tables. All carry a version."""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from reprise.artifacts.errors import InputError, RepriseError
from reprise.artifacts.files.atomic import replacing, write_text

if TYPE_CHECKING:
    import pyarrow as pa
    import pyarrow.parquet as pq

FORMAT = 1
_FORMAT_KEY = b"reprise.format"

DocumentT = TypeVar("DocumentT", bound="Document")


class DamagedError(RepriseError):
    """A stored file cannot be read back."""


def require_known_format(version: int, path: Path) -> None:
    if version > FORMAT:
        raise InputError(
            f"{path} has format {version}, and this Reprise reads up to {FORMAT}. Upgrade Reprise to open it."
        )


class Document(BaseModel):
    """A versioned JSON file. A field whose name in the code is not its stored one has the stored one as its alias."""

    model_config = ConfigDict(serialize_by_alias=True, validate_by_name=True)

    format: int = FORMAT

    @classmethod
    def read(cls: type[DocumentT], path: Path) -> DocumentT:
        try:
            content = json.loads(path.read_bytes())
            require_known_format(content["format"], path)
            return cls.model_validate(content)
        except (ValueError, KeyError, TypeError) as error:
            raise DamagedError(f"{path} is damaged. Restore it, or remove its folder.") from error

    def write(self, path: Path) -> None:
        write_text(path, self.model_dump_json(indent=2) + "\n")

    def append_to(self, log: Path) -> None:
        """Adds it to a JSON Lines file."""
        with log.open("a", encoding="utf-8") as file:
            # A line break comes first too, in case a full disk or a kill has left half a line.
            file.write(f"\n{self.model_dump_json()}\n")

    @classmethod
    def read_log(cls: type[DocumentT], log: Path, start: int = 0) -> list[tuple[DocumentT, int]]:
        """Each whole line of a JSON Lines file from the byte `start` on, with the byte at which the line ends."""
        documents, end = [], start
        with suppress(FileNotFoundError), log.open("rb") as file:
            file.seek(start)
            while (line := file.readline()).endswith(b"\n"):
                end += len(line)
                with suppress(ValidationError):
                    documents.append((cls.model_validate_json(line), end))
        for document, _ in documents:
            require_known_format(document.format, log)
        return documents


def write_table(table: "pa.Table", path: Path) -> None:
    import pyarrow.parquet as pq

    with replacing(path) as draft:
        versioned = table.replace_schema_metadata({_FORMAT_KEY: str(FORMAT)})
        pq.write_table(versioned, draft, compression="zstd", write_page_checksum=True)


def write_batches(batches: Iterable["pa.RecordBatch"], schema: "pa.Schema", path: Path, rows_in_a_group: int) -> None:
    """Like `write_table`, for a table that is too large for memory."""
    import pyarrow.parquet as pq

    versioned = schema.with_metadata({_FORMAT_KEY: str(FORMAT)})
    options = {"compression": "zstd", "write_page_checksum": True, "write_statistics": False}
    with replacing(path) as draft, pq.ParquetWriter(draft, versioned, **options) as writer:
        for batch in batches:
            writer.write_batch(batch, rows_in_a_group)


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise DamagedError(f"{path} is missing or damaged.") from error


def open_table(path: Path) -> "pq.ParquetFile":
    import pyarrow.parquet as pq

    with reading(path):
        file = pq.ParquetFile(path, page_checksum_verification=True)
        require_known_format(int(file.schema_arrow.metadata[_FORMAT_KEY]), path)
    return file


def read_table(path: Path) -> "pa.Table":
    with reading(path):
        return open_table(path).read()
