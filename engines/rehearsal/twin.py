"""A twin's folder, with all but its weights. Its vocabulary and its special ids follow the tokenizer."""

import json
from collections.abc import Sequence
from pathlib import Path

import tokenizers

from reprise.artifacts.data.sight import ARCHITECTURES
from reprise.artifacts.data.tokenizer import Tokenizer
from reprise.artifacts.digests import FileDigests, digest_of
from reprise.artifacts.errors import InputError
from reprise.artifacts.files import write_text
from reprise.artifacts.locks import locked
from reprise.artifacts.model_files import copy_all_but_weights, declared_stop_ids, read_json, side_files
from reprise.artifacts.rehearsals import Twin
from reprise.engines.rehearsal.layout import Layout
from reprise.engines.rehearsal.sizes import Config, tiny_config

LOCK = "lock"
_IMAGE_TOKENS = {
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
}
_MEAN_ANSWER_TOKENS = 16


def prepare_twin(original: Path, layouts: Sequence[Layout], seed: int, twins: Path, digests: FileDigests) -> Twin:
    """In a folder under `twins`, which an earlier rehearsal may have filled."""
    config, stop_id = read_json(original / "config.json"), Tokenizer(original).end_of_turn
    tokenizer = tokenizers.Tokenizer.from_file(str(original / "tokenizer.json"))
    special = tokenizer.get_added_tokens_decoder().keys()
    declared, notes = declared_stop_ids(original), []
    if not (stop_ids := sorted((declared & special) | ({stop_id} if stop_id is not None else set()))):
        raise InputError(f"Nothing would end an answer of {original}. Give its tokenizer_config.json an `eos_token`.")
    if foreign := sorted(declared - {*stop_ids}):
        notes.append(f"its config has the stop id {foreign[0]}, which is no special token of its tokenizer")

    tiny, are_added = tiny_config(config, layouts), False
    if config.get("model_type") in ARCHITECTURES:
        _require_processor(original)
        are_added = any(tokenizer.token_to_id(each) is None for each in _IMAGE_TOKENS.values())
        tokenizer.add_special_tokens([each for each in _IMAGE_TOKENS.values() if tokenizer.token_to_id(each) is None])
        tiny |= {key: tokenizer.token_to_id(token) for key, token in _IMAGE_TOKENS.items()}
        if are_added or any(config.get(key, tiny[key]) != tiny[key] for key in _IMAGE_TOKENS):
            notes.append("its config's image tokens are not its tokenizer's")
    ids, text = set(tokenizer.get_vocab().values()), tiny.get("text_config") or tiny
    if text["vocab_size"] <= max(ids):
        notes.append(f"its tokenizer has {max(ids) + 1} ids, and its config room for {text['vocab_size']}")
    text["vocab_size"] = max(ids) + 1

    files = {"config.json": tiny}
    if (original / "generation_config.json").is_file():
        files["generation_config.json"] = read_json(original / "generation_config.json")
    for section in (text, *files.values()):
        _follow_tokenizer(section, stop_ids, set(special))
    code = [digests.of(Path(__file__).with_name(name)) for name in ("twin.py", "twin_weights.py")]
    folder = twins / digest_of([files, digests.by_name(original, side_files(original)), seed, code])[:16]
    with locked(folder / LOCK):
        if not (whole := folder / "prepared").exists():
            copy_all_but_weights(original, folder)
            for name, content in files.items():
                write_text(folder / name, json.dumps(content, indent=2))
            if are_added:
                _save_tokenizer(tokenizer, folder)
            whole.touch()
    folder.touch()  # a twin goes some time after its last use
    # The last ordinary ids are the rarest, so a prompt is unlikely to end with one.
    end = max(ids - tokenizer.get_added_tokens_decoder().keys(), default=0) + 1
    last_words = end - len(ids) // _MEAN_ANSWER_TOKENS, end
    stop_id = stop_ids[0] if stop_id is None else stop_id
    return Twin(folder=folder, seed=seed, stop_id=stop_id, last_words=last_words, notes=tuple(notes))


def _save_tokenizer(tokenizer: tokenizers.Tokenizer, folder: Path) -> None:
    """Where the config lists added tokens, transformers ignores any others."""
    tokenizer.save(str(folder / "tokenizer.json"))
    if (file := folder / "tokenizer_config.json").is_file():
        added = {number: token.__getstate__() for number, token in tokenizer.get_added_tokens_decoder().items()}
        write_text(file, json.dumps(read_json(file) | {"added_tokens_decoder": added}, indent=2))


def _follow_tokenizer(section: Config, stop_ids: list[int], special: set[int]) -> None:
    if section.get("eos_token_id") is not None:
        section["eos_token_id"] = stop_ids[0] if len(stop_ids) == 1 else stop_ids
    for key in ("bos_token_id", "pad_token_id"):
        if key in section and section[key] not in special:
            section[key] = None
    for key in section.keys() & {"dtype", "torch_dtype"}:
        section[key] = "bfloat16"


def _require_processor(model: Path) -> None:
    if not any((model / name).is_file() for name in ("preprocessor_config.json", "processor_config.json")):
        raise InputError(f"{model} has no preprocessor_config.json. Copy it from the original model.")
