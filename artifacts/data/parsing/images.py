"""A row's images, as bytes: from the cell itself, or from the files that it names."""

import base64
import binascii
import io
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from reprise.artifacts.data.parsing.columns import BrokenRow, Columns, find_columns, listed, unpacked, value_at
from reprise.artifacts.data.parsing.messages import IMAGE, Message
from reprise.artifacts.errors import InputError
from reprise.artifacts.recipe.sections.data import NO_IMAGES, Source

# Pillow knows more formats, but runs other programs to read some of them.
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")
_NAMES_AN_IMAGE = re.compile(
    r"^data:|^(https?|file)://|\.(png|jpe?g|webp|gif|bmp|tiff?|svg|avif|heic)$|^\S{300}", re.IGNORECASE
)
_MOST_BYTES = 64 << 20
_NARROWEST = 200


class ImageReader:
    """Reads the images of one file's rows. Any row may be the first that has one."""

    def __init__(self, source: Source, sample: Sequence[Columns], place: str, file: str) -> None:
        named, self._source = source.image_column, source
        self._folders = source.image_folders(Path(file))
        wanted = () if named == NO_IMAGES else (named,) if named else ("images", "image")
        self._names = list(dict.fromkeys(each for name in wanted for each in [*find_columns(sample, name), name]))
        if named and wanted and not find_columns(sample, named) and not any(named in row for row in sample):
            raise InputError(f"{place}: `image_column` is `{named}`, but the columns are {listed(sample)}. Name one.")
        self._are_usual = any(map(self.column_of, sample))

    def column_of(self, row: Columns) -> str | None:
        for name in self._names:
            if (name in row or "." in name) and (items := _items(value_at(row, name))):
                # Some sets keep a container's name under `image`.
                is_doubtful = name.lower() == "image" and not self._source.image_column
                if not is_doubtful or any(not isinstance(each, str) or _NAMES_AN_IMAGE.search(each) for each in items):
                    return name
        return None

    def read(self, row: Columns, column: str) -> list[bytes]:
        try:
            return [_verified(_content(item, column, self._folders), item) for item in _items(value_at(row, column))]
        except BrokenRow as problem:
            raise BrokenRow(f"{problem} (`image_column: none` leaves `{column}` unread)") from None

    def placed(self, messages: list[Message], images: int, at: int = -1) -> list[Message]:
        """Images that the text does not place come before the text of the message `at`."""
        if not images and not self._are_usual:
            return messages
        places = sum(message["content"].count(IMAGE) for message in messages)
        if places and places != images:
            raise BrokenRow(f"its prompt has `{IMAGE}` {places} times, but it has {images} images")
        if places or self._source.templated:
            return messages
        placed = list(messages)
        placed[at] = messages[at] | {"content": IMAGE * images + messages[at]["content"]}
        return placed


def _items(value: Any) -> list[Any]:
    value = unpacked(value, any_list=True)
    items = [_inside(item) for item in (value if isinstance(value, list) else [value])]
    return [item for item in items if item not in (None, "") and item == item]  # pandas writes NaN for none


def _inside(item: Any) -> Any:
    """Unwraps an image from the record in which Hugging Face's datasets and verl keep it."""
    if isinstance(item, dict):
        return next(
            (item[key] for key in ("bytes", "path", "image") if item.get(key)), item if any(item.values()) else None
        )
    return item.strip() if isinstance(item, str) else item


def _content(item: Any, column: str, folders: Sequence[Path]) -> bytes:
    if isinstance(item, bytes):
        return item
    if not isinstance(item, str):
        raise BrokenRow(f"`{column}` must hold images, as paths or bytes")
    if item.startswith("data:"):
        try:
            return base64.b64decode(item.partition(",")[2])
        except (binascii.Error, ValueError):
            raise BrokenRow("its image is not valid base64") from None
    if "://" in (name := item.removeprefix("file://")):
        raise BrokenRow(f"its image {name.partition('?')[0]} is a URL, and must be downloaded first")
    path = folders[0] / name
    try:
        path = next((each / name for each in folders if (each / name).is_file()), path)
        if not path.is_file():
            raise BrokenRow(f"its image {path} is missing, or needs an `image_folder`")
        if path.stat().st_size > _MOST_BYTES:
            raise BrokenRow(f"its image {path} is larger than {_MOST_BYTES >> 20} MiB")
        return path.read_bytes()
    except OSError as error:
        raise BrokenRow(f"its image {str(path)[:200]} cannot be read ({error.strerror})") from None


def _verified(content: bytes, item: Any) -> bytes:
    from PIL import Image

    name = f" {item}" if isinstance(item, str) and not item.startswith("data:") else ""
    try:
        image = Image.open(io.BytesIO(content), formats=FORMATS)
        shortest, longest = sorted(image.size)
        image.draft(None, (1, 1))  # a JPEG is then decoded at an eighth of its size
        image.load()
    except Exception:  # Pillow's errors are of many kinds
        raise BrokenRow(f"its image{name} is broken, too large, or none of {', '.join(FORMATS)}") from None
    if image.mode.startswith(("I", "F")):
        raise BrokenRow(f"its image{name} has more than 8 bits of grey")
    if longest > _NARROWEST * shortest:
        raise BrokenRow(f"its image{name} is over {_NARROWEST} times as long as it is wide")
    return content
