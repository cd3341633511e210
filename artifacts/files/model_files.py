"""Hugging Face model folders: finding one, here or on the hub, and which of its files do what."""

import json
import os
import shutil
from pathlib import Path
from typing import Any

from reprise.artifacts.errors import InputError, TransientError
from reprise.artifacts.files.atomic import read_text
from reprise.artifacts.files.digests import FileDigests, digest_of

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


def _download(path: str, config_only: bool, with_weights: bool = True) -> Path:
    import httpx
    from huggingface_hub import hf_hub_download, snapshot_download
    from huggingface_hub.errors import OfflineModeIsEnabled

    name, revision = split_revision(path)
    try:
        if config_only:
            return Path(hf_hub_download(name, "config.json", revision=revision)).parent
        wanted = ["config.json", *SIDE_FILES, *([INDEX, "model*.safetensors"] if with_weights else [])]
        try:
            return Path(snapshot_download(name, revision=revision, allow_patterns=wanted))
        except (OfflineModeIsEnabled, httpx.ConnectError, httpx.ConnectTimeout) as error:
            # Without the hub, the library turns to its cache for a branch, but not for a commit.
            try:
                return Path(snapshot_download(name, revision=revision, allow_patterns=wanted, local_files_only=True))
            except OSError:
                raise error from None
    except (OSError, ValueError, httpx.HTTPError) as error:
        cause = lasting_cause(error, name)
        raise InputError(
            f"Cannot find the model {path}: it is not a folder, and the Hugging Face hub did not give it ({cause}). "
            f"Check the name{', the revision' * bool(revision)} and the network. A private model needs HF_TOKEN."
        ) from None


def lasting_cause(error: Exception, name: str) -> str:
    """Names the cause of a failed request to the hub. Raises TransientError instead if another try may work."""
    import httpx

    # For some failures, the library says only that its cache lacks the file.
    first = error if hasattr(error, "response") else error.__cause__ or error
    status = getattr(getattr(first, "response", None), "status_code", None) or 0
    cause = f"HTTP {status}" if status else type(first).__name__
    if isinstance(first, httpx.TimeoutException) or status >= 500 or status == httpx.codes.TOO_MANY_REQUESTS:
        raise TransientError(f"The Hugging Face hub did not give {name} in time ({cause}).") from None
    return cause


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
