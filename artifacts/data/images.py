"""A row's images, as bytes: from the cell itself, or from the files that it names."""

import base64
import binascii
import io
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from reprise.artifacts.data.columns import BrokenRow, Columns, find_columns, listed, unpacked, value_at
from reprise.artifacts.data.json_rows import DECODER
from reprise.artifacts.data.messages import IMAGE, Message
from reprise.artifacts.errors import InputError
from reprise.artifacts.recipe.data import NO_IMAGES, Source

# Pillow knows more, but hands some to other programs.
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")
_NAMES_AN_IMAGE = re.compile(r"^data:image/|\.(png|jpe?g|webp|gif|bmp|tiff?)$", re.IGNORECASE)
_MOST_BYTES = 64 << 20


def find_image_column(source: Source, sample: Sequence[Columns], place: str) -> str | None:
    """Unless it is named, it must hold images: some sets keep a container's name under `image`."""
    if named := source.image_column:
        if named != NO_IMAGES and not find_columns(sample, named) and not any(named in row for row in sample):
            raise InputError(f"{place}: `image_column` is `{named}`, but the columns are {listed(sample)}. Name one.")
        return None if named == NO_IMAGES else named
    for name in ("images", "image"):
        items = [item for row in sample for item in _items(value_at(row, name))]
        if any(isinstance(item, bytes) or _NAMES_AN_IMAGE.search(str(item)) for item in items):
            return name
    # The first image may come after these rows.
    return next(
        (name for name in ("images", "image") if all(name in row and not _items(row[name]) for row in sample)), None
    )


def images_in(value: Any, column: str, folder: Path) -> list[bytes]:
    return [_sound(_content(item, column, folder), item) for item in _items(value)]


def with_places(messages: list[Message], images: int) -> list[Message]:
    """Images that the text does not place come before the last message's text."""
    places = sum(message["content"].count(IMAGE) for message in messages)
    if not places:
        return [*messages[:-1], messages[-1] | {"content": IMAGE * images + messages[-1]["content"]}]
    if places != images:
        raise BrokenRow(f"its prompt has `{IMAGE}` {places} times, but it has {images} images")
    return messages


def _items(value: Any) -> list[Any]:
    value = unpacked(value)
    if isinstance(value, str) and value.lstrip().startswith("["):  # a list in a cell of a CSV file
        try:
            value = DECODER.decode(value.strip().replace("'", '"') if '"' not in value else value.strip())
        except ValueError:
            return [value]
    items = [_inside(item) for item in (value if isinstance(value, list) else [value])]
    return [item for item in items if item not in (None, "") and item == item]  # pandas writes NaN for none


def _inside(item: Any) -> Any:
    """As Hugging Face's datasets and verl wrap an image."""
    if isinstance(item, dict):
        return next(
            (item[key] for key in ("bytes", "path", "image") if item.get(key)), item if any(item.values()) else None
        )
    return item


def _content(item: Any, column: str, folder: Path) -> bytes:
    if isinstance(item, bytes):
        return item
    if not isinstance(item, str):
        raise BrokenRow(f"`{column}` must hold images, as paths or bytes")
    if item.startswith("data:"):
        try:
            return base64.b64decode(item.partition(",")[2])
        except (binascii.Error, ValueError):
            raise BrokenRow("its image is no valid base64") from None
    if "://" in (name := item.removeprefix("file://")):
        raise BrokenRow(f"its image {name.partition('?')[0]} is a URL, and must be downloaded first")
    path = folder / name
    try:
        if not path.is_file():
            raise BrokenRow(f"its image {path} is missing (paths start from `image_folder`)")
        if path.stat().st_size > _MOST_BYTES:
            raise BrokenRow(f"its image {path} is larger than {_MOST_BYTES >> 20} MiB")
        return path.read_bytes()
    except OSError as error:
        raise BrokenRow(f"its image {str(path)[:200]} cannot be read ({error.strerror})") from None


def _sound(content: bytes, item: Any) -> bytes:
    """As far as can be told without decoding it."""
    from PIL import Image

    try:
        Image.open(io.BytesIO(content), formats=FORMATS).verify()
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError):
        name = f" {item}" if isinstance(item, str) and not item.startswith("data:") else ""
        raise BrokenRow(f"its image{name} is broken, too large, or none of {', '.join(FORMATS)}") from None
    return content
