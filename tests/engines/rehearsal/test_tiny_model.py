"""Tiny versions of full-size configs, as transformers alone loads and runs them."""

import pytest
import torch
import transformers

from reprise.artifacts.files.digests import FileDigests
from reprise.artifacts.files.model_files import copy_all_but_weights
from reprise.artifacts.recipe.sections.rollout import Placement
from reprise.artifacts.recipe.sections.train import Parallel
from reprise.engines.models.config import require_tensors
from reprise.engines.models.families import FAMILIES
from reprise.engines.rehearsal.layout import Layout
from reprise.engines.rehearsal.tiny_model import prepare_tiny_model
from reprise.engines.rehearsal.tiny_weights import write_weights
from tests import reference
from tests.descriptions import STOP, WORDS, describe

KINDS = [*FAMILIES, "qwen3_5", "qwen3_5_moe", "qwen3_vl", "qwen3_vl_moe", "mixtral", "gpt2"]


@pytest.mark.parametrize("kind", KINDS)
def test_a_tiny_model_has_the_architecture_and_ends_its_responses(tmp_path, kind):
    config = transformers.AutoConfig.for_model(kind, **{"tie_word_embeddings": True} if kind == "qwen3" else {})
    original = describe(tmp_path / "original", config.to_dict())
    layout = Layout(Parallel(tensor=2), 2, Placement())

    tiny = prepare_tiny_model(original, [layout], 0, tmp_path / "cache", FileDigests(tmp_path / "digests"))
    write_weights(tiny)

    require_tensors(tiny.folder)
    model = reference.load(tiny.folder)
    assert type(model.config) is type(config)
    assert model.num_parameters() < 10_000_000
    assert model.get_input_embeddings().num_embeddings == len(WORDS) + 4 * hasattr(config, "vision_config")
    with torch.no_grad():
        after_any, after_a_last_word = (
            reference.logprobs(model, [1, 4, 20, word], [STOP], 1.0).exp().item() for word in (30, tiny.last_words[0])
        )
    assert after_any < 0.02
    assert after_a_last_word > 0.9


def test_transformers_knows_the_image_tokens_that_a_tiny_model_adds(tmp_path, smollm):
    copy_all_but_weights(smollm, original := tmp_path / "original")
    transformers.Qwen3_5Config().save_pretrained(original)
    (original / "preprocessor_config.json").write_text("{}")
    layout = Layout(Parallel(), 1, Placement())

    tiny = prepare_tiny_model(original, [layout], 0, tmp_path / "cache", FileDigests(tmp_path / "digests"))

    config, tokenizer = (
        transformers.AutoConfig.from_pretrained(tiny.folder),
        transformers.AutoTokenizer.from_pretrained(tiny.folder),
    )
    expected = [config.vision_start_token_id, config.image_token_id, config.vision_end_token_id, 2]
    assert tokenizer.encode("<|vision_start|><|image_pad|><|vision_end|><|im_end|>") == expected
