"""Makes the folder of the tiny model that a rehearsal trains, with all but its weights.

It has the real model's architecture, vocabulary and special ids, and sizes that the layouts of all phases divide.
"""

import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tokenizers

from reprise.artifacts.data.tokens.image_processor import ARCHITECTURES
from reprise.artifacts.data.tokens.tokenizer import Tokenizer
from reprise.artifacts.errors import InputError
from reprise.artifacts.files.atomic import write_text
from reprise.artifacts.files.digests import FileDigests, digest_of
from reprise.artifacts.files.locks import locked
from reprise.artifacts.files.model_files import copy_all_but_weights, declared_stop_ids, read_json, side_files
from reprise.artifacts.formats.rehearsals import TinyModel
from reprise.artifacts.recipe.sections.train import Parallel
from reprise.engines.models.architecture import ModelConfig
from reprise.engines.models.config import (
    EXPERTS,
    HEADS,
    HIDDEN,
    INTERMEDIATE,
    LAYERS,
    parse_model_config,
    rope_parameters,
)
from reprise.engines.rehearsal.layout import Layout

Config = dict[str, Any]
# vLLM's kernels for CPUs take no narrower head, and no narrower share of an expert.
_HEAD_DIM = 32
_HIDDEN, _EXPERTS = 64, 4
LOCK = "lock"
_IMAGE_TOKENS = {
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
}
_MEAN_RESPONSE_TOKENS = 16


def prepare_tiny_model(
    original: Path, layouts: Sequence[Layout], seed: int, cache: Path, digests: FileDigests
) -> TinyModel:
    """It is made in a folder under `cache`, which an earlier rehearsal may have filled."""
    config, stop_id = read_json(original / "config.json"), Tokenizer(original).end_of_turn
    tokenizer = tokenizers.Tokenizer.from_file(str(original / "tokenizer.json"))
    special = tokenizer.get_added_tokens_decoder().keys()
    declared, notes = declared_stop_ids(original), []
    if not (stop_ids := sorted((declared & special) | ({stop_id} if stop_id is not None else set()))):
        raise InputError(f"Nothing would end a response of {original}. Give its tokenizer_config.json an `eos_token`.")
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
    code = [digests.of(Path(__file__).with_name(name)) for name in ("tiny_model.py", "tiny_weights.py")]
    folder = cache / digest_of([files, digests.by_name(original, side_files(original)), seed, code])[:16]
    with locked(folder / LOCK):
        if not (whole := folder / "prepared").exists():
            copy_all_but_weights(original, folder)
            for name, content in files.items():
                write_text(folder / name, json.dumps(content, indent=2))
            if are_added:
                _save_tokenizer(tokenizer, folder)
            whole.touch()
    folder.touch()  # a tiny model is removed some time after its last use
    # The last ordinary ids are the rarest, so a prompt is unlikely to end with one.
    end = max(ids - tokenizer.get_added_tokens_decoder().keys(), default=0) + 1
    last_words = end - len(ids) // _MEAN_RESPONSE_TOKENS, end
    stop_id = stop_ids[0] if stop_id is None else stop_id
    return TinyModel(folder=folder, seed=seed, stop_id=stop_id, last_words=last_words, notes=tuple(notes))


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


def tiny_config(whole: Config, layouts: Sequence[Layout]) -> Config:
    """The config with tiny sizes. Every other setting stays."""
    model, text = parse_model_config(whole), whole.get("text_config") or whole
    tiny = _with(text, _widths(model, text, layouts) | _depths(model, text, layouts) | _experts(model, layouts))
    hidden = parse_model_config(tiny).hidden
    if text is not whole:
        tiny = whole | {"text_config": tiny}
    if tower := whole.get("vision_config"):
        tiny["vision_config"] = _with(tower, _tower(tower, layouts) | {"out_hidden_size": hidden})
    return tiny


def _with(config: Config, sizes: Config) -> Config:
    """Changes only the sizes that the config has. A null or absent one follows from the others."""
    return config | {name: size for name, size in sizes.items() if config.get(name) is not None}


def _of_ranks(layouts: Sequence[Layout]) -> list[Parallel]:
    return [each for layout in layouts for each in layout.of_ranks]


def _tower(tower: Config, layouts: Sequence[Layout]) -> Config:
    heads = math.lcm(2, *(each.replica for each in layouts))
    return {
        **dict.fromkeys(("depth", *LAYERS), 2),
        **dict.fromkeys(("num_heads", *HEADS), heads),
        "hidden_size": heads * _HEAD_DIM,
        "intermediate_size": 2 * heads * _HEAD_DIM,
        # Each of these layers of the tower feeds a layer of the language model.
        "deepstack_visual_indexes": [0] if tower.get("deepstack_visual_indexes") else [],
    }


def _widths(model: ModelConfig, text: Config, layouts: Sequence[Layout]) -> Config:
    groups = max(2, math.lcm(*(each.replica for each in layouts), *(each.tensor for each in _of_ranks(layouts))))
    heads = math.lcm(
        groups * (2 if model.heads > model.kv_heads else 1),
        *(each.tensor * each.context for each in _of_ranks(layouts)),
    )
    rope = rope_parameters(text)
    # A head keeps its size wherever the config gives it, since kernels and rotary sections are made for that.
    if text.get("head_dim"):
        hidden = math.lcm(_HIDDEN, heads)
    else:
        hidden = heads * (model.head_dim if any(isinstance(each, list) for each in rope.values()) else _HEAD_DIM)
    # No matrix of an expert is square: transformers tells by the shape whether a stored one is transposed.
    units, linear = math.lcm(3 * hidden, groups * _HEAD_DIM), model.linear
    return {
        **dict.fromkeys(HIDDEN, hidden),
        **dict.fromkeys(HEADS, heads),
        "num_key_value_heads": heads if model.kv_heads == model.heads else groups if model.kv_heads > 1 else 1,
        **dict.fromkeys((*INTERMEDIATE, "shared_expert_intermediate_size"), units),
        "linear_num_key_heads": groups,
        "linear_num_value_heads": groups
        * (linear.value_heads // linear.key_heads if linear and linear.key_heads else 1),
    }


def _depths(model: ModelConfig, text: Config, layouts: Sequence[Layout]) -> Config:
    """Enough layers for one of each kind, and as many for every stage of a pipeline."""
    kinds = list(text.get("layer_types") or ())
    period = text.get("full_attention_interval") or text.get("sliding_window_pattern")
    fewest = max(2, period if isinstance(period, int) else 0, *(kinds.index(kind) + 1 for kind in set(kinds)))
    stages = math.lcm(*(each.pipeline for each in _of_ranks(layouts)))
    layers = fewest + -fewest % stages
    return {
        **dict.fromkeys(LAYERS, layers),
        "layer_types": (kinds * layers)[:layers],
        "max_window_layers": layers * (text.get("max_window_layers") or 0) // model.layers,
        "mlp_only_layers": [0] if text.get("mlp_only_layers") else [],
        "first_k_dense_replace": min(1, text.get("first_k_dense_replace") or 0),
    }


def _experts(model: ModelConfig, layouts: Sequence[Layout]) -> Config:
    if not model.experts:
        return {}
    ranks = math.lcm(*(each.trainer.expert for each in layouts), *(each.replica for each in layouts))
    return {
        **dict.fromkeys(EXPERTS, math.lcm(_EXPERTS, 2 * ranks)),
        "num_experts_per_tok": min(2, model.experts.per_token),
        "n_group": 1,
        "topk_group": 1,
    }
