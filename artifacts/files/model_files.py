"""Hugging Face model folders: finding one, here or on the hub, and which of its files do what."""

import json
import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from reprise.artifacts.errors import InputError, TransientError
from reprise.artifacts.faults import is_transient, retried, service_error, status_of
from reprise.artifacts.files.atomic import read_text
from reprise.artifacts.files.digests import FileDigests, digest_of

T = TypeVar("T")
INDEX = "model.safetensors.index.json"
SINGLE_FILE = "model.safetensors"
# Copied to an export, never regenerated: libraries drop what they do not know when they save.
SIDE_FILES = (
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
    "vocab.json",
    "merges.txt",
    "tokenizer.model",
    "chat_template.json",
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
)


def locate_model(path: str, *, config_only: bool = False) -> Path:
    """The model's folder. A model on the hub is downloaded to the Hugging Face cache."""
    folder = Path(path) if Path(path).is_absolute() else _download(path, config_only)
    if not (folder / "config.json").is_file():
        problem = "has no config.json" if folder.is_dir() else "is not a folder"
        raise InputError(f"The model {path} {problem}. Set `model.path` to a model's folder or its name on the hub.")
    if not config_only or Path(path).is_absolute():
        for file in [folder / "tokenizer.json", *weight_files(folder)]:
            if not file.is_file():
                raise InputError(
                    f"The model {path} has no {file.name}. "
                    "Reprise needs tokenizer.json and safetensors weights: save the model again with transformers."
                )
    return folder


def locate_model_from(directory: Path, name: str, *, config_only: bool = False) -> Path:
    """`name` is a path from that directory if there is such a one, or else on the hub."""
    folder = directory / os.path.expanduser(name)  # noqa: PTH111 (Path's raises on ~nobody)
    is_path = folder.exists() or name.startswith((".", "/", "~"))
    return locate_model(str(folder) if is_path else name, config_only=config_only)


def locate_weights(name: str) -> Path:
    """The folder of a model that needs no tokenizer. `name` is a path if there is such a one, or else on the hub."""
    is_path = Path(name).exists() or name.startswith((".", "/"))
    folder = Path(name).absolute() if is_path else _download(name, config_only=False)
    for file in [folder / "config.json", *weight_files(folder)]:
        if not file.is_file():
            raise InputError(f"There is no {file}. Give a model's folder, with safetensors weights.")
    return folder


def locate_tokenizer(path: str) -> Path:
    """Like `locate_model`, with no need for weights."""
    folder = Path(path) if Path(path).is_absolute() else _download(path, config_only=False, with_weights=False)
    if not (folder / "tokenizer.json").is_file():
        raise InputError(f"The model {path} has no tokenizer.json. Give a model's folder or its name on the hub.")
    return folder


def locate_description(path: str) -> Path:
    """The folder with a model's config and tokenizer. It need not have weights."""
    if Path(path).is_absolute() and not Path(path).is_dir():
        raise InputError(f"The model {path} is not a folder. Give a model's folder or its name on the hub.")
    if not ((folder := locate_tokenizer(path)) / "config.json").is_file():
        raise InputError(f"The model {path} has no config.json. Copy it from the original model.")
    return folder


def split_revision(path: str) -> tuple[str, str | None]:
    """A model on the hub is NAME, or NAME@REVISION with a branch, a tag or a commit."""
    name, _, revision = (path, "", "") if Path(path).is_absolute() else path.partition("@")
    return name, revision or None


def current_commit(name: str) -> str:
    """The commit of a model on the hub. The cache names each snapshot's folder after it."""
    return _download(name, config_only=True).name


def require_on_hub(path: str) -> None:
    """Asks the hub itself, whatever the cache has, whether the model's files may be downloaded."""
    from huggingface_hub import constants, get_hf_file_metadata, hf_hub_url

    name, revision = split_revision(path)
    if constants.HF_HUB_OFFLINE:
        locate_model(path)
        return
    ask = partial(get_hf_file_metadata, hf_hub_url(name, "config.json", revision=revision))
    from_hub(ask, f"Cannot find the model {path}: it is not a folder", "A private or gated model needs HF_TOKEN.")


def _download(path: str, config_only: bool, with_weights: bool = True) -> Path:
    from huggingface_hub import hf_hub_download, snapshot_download

    name, revision = split_revision(path)
    wanted = ["config.json", *SIDE_FILES, *([INDEX, "model*.safetensors"] if with_weights else [])]
    snapshot = partial(snapshot_download, name, revision=revision, allow_patterns=wanted)

    def download() -> Path:
        if config_only:
            return Path(hf_hub_download(name, "config.json", revision=revision)).parent
        try:
            return Path(snapshot())
        except Exception as error:
            # Without the hub, the library turns to its cache for a branch, but not for a commit.
            if not status_of(error) or is_transient(error):
                with suppress(OSError, ValueError):
                    # With no list of files in its cache, it takes a folder with only the config for whole.
                    if len(list((cached := Path(snapshot(local_files_only=True))).iterdir())) > 1:
                        return cached
            raise

    advice = f"Check the name{', the revision' * bool(revision)} and the network. A private model needs HF_TOKEN."
    return from_hub(download, f"Cannot find the model {path}: it is not a folder", advice)


def from_hub(request: Callable[[], T], problem: str, advice: str) -> T:
    """Makes requests to the hub, again if they fail in passing."""
    import httpx

    def once() -> T:
        try:
            return request()
        except (OSError, ValueError, RuntimeError, httpx.HTTPError) as error:
            # For some failures, the library says only that its cache lacks the file.
            cause = f"HTTP {status}" if (status := status_of(error)) else type(error.__cause__ or error).__name__
            text = f"{problem}, and the Hugging Face hub did not give it ({cause})."
            # The downloader of large files, hf-xet, says no more than that its storage (CAS) failed.
            if isinstance(error, RuntimeError) and "CAS" in str(error):
                raise TransientError(text) from None
            raise service_error(text, error, advice) from None

    return retried(once)


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise InputError(f"{path}, line {error.lineno}: not valid JSON ({error.msg}). Fix it.") from None
    if not isinstance(content, dict):
        raise InputError(f"{path} does not hold a JSON object. Download it again.")
    return content


def weight_files(folder: Path) -> list[Path]:
    if (folder / INDEX).is_file():
        return [folder / name for name in sorted(set(read_json(folder / INDEX).get("weight_map", {}).values()))]
    return [folder / SINGLE_FILE]


def side_files(folder: Path) -> list[Path]:
    return [file for pattern in SIDE_FILES for file in sorted(folder.glob(pattern)) if file.is_file()]


def model_digest(folder: Path, digests: FileDigests) -> str:
    return digest_of(digests.by_name(folder, [folder / "config.json", *weight_files(folder), *side_files(folder)]))


def copy_all_but_weights(source: Path, target: Path) -> None:
    for file in [source / "config.json", *side_files(source)]:
        copy = target / file.relative_to(source)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, copy)


def declared_stop_ids(folder: Path) -> set[int]:
    """The end-of-sequence ids of both config files, which differ in Qwen's models."""
    stop_ids: set[int] = set()
    for path in (folder / "config.json", folder / "generation_config.json"):
        config = read_json(path) if path.is_file() else {}
        for section in (config, config.get("text_config") or {}):
            if (declared := section.get("eos_token_id")) is not None:
                stop_ids.update(declared if isinstance(declared, list) else [declared])
    return stop_ids
