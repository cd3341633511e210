"""Gives a rehearsal's tiny models random weights. It runs in the engine environment, with each TinyModel as JSON."""

import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

from reprise.artifacts.files.atomic import replacing
from reprise.artifacts.files.model_files import SINGLE_FILE
from reprise.artifacts.formats.rehearsals import TinyModel
from reprise.artifacts.recipe.sections.pool import Pool
from reprise.engines.accelerators import find_accelerator
from reprise.engines.models.hugging_face import model_class

_MOST_PARAMETERS = 300_000_000
# Larger than transformers' own, so that a tensor in the wrong place shows in the log-probabilities.
_SPREAD = 0.05
# In the first dimension of an embedding.
_OF_A_LAST_WORD, _OF_THE_STOP = 2.0, 8.0
_LEAST_STOP_LOGIT = 16.0


@torch.no_grad()
def write_weights(tiny: TinyModel) -> None:
    from transformers import AutoConfig

    config = AutoConfig.from_pretrained(tiny.folder, trust_remote_code=False)
    with torch.device("meta"):
        parameters = model_class(config).from_config(config).num_parameters()
    if parameters > _MOST_PARAMETERS:
        sys.exit(f"it would still have {parameters:,} parameters, since `{config.model_type}` has unknown sizes")
    torch.manual_seed(tiny.seed)
    model = model_class(config).from_config(config, dtype=torch.float32).eval()
    for parameter in model.parameters():
        if parameter.ndim > 1:
            parameter.normal_(std=_SPREAD)
    _teach_to_stop(model, tiny)
    with replacing(tiny.folder / SINGLE_FILE) as draft:
        save_file(_as_published(model.to(torch.bfloat16)), draft, {"format": "pt"})


def _teach_to_stop(model: Any, tiny: TinyModel) -> None:
    """A random model would never end a response. One dimension, which no layer writes, says that it is time to."""
    embedding, head = model.get_input_embeddings().weight, model.get_output_embeddings().weight
    for parameter in model.get_decoder().parameters():
        if parameter.ndim > 1 and parameter.shape[-2] == embedding.shape[1]:
            parameter[..., 0, :] = 0
    embedding[:, 0] = head[:, 0] = 0
    embedding[slice(*tiny.last_words), 0] = _OF_A_LAST_WORD
    head[tiny.stop_id, 0] = _OF_THE_STOP
    # Norms after each block make the other dimensions larger, and so weaken this one.
    logit = model(torch.tensor([[tiny.last_words[0]]]), use_cache=False).logits[0, 0, tiny.stop_id]
    head[tiny.stop_id, 0] *= max(1.0, _LEAST_STOP_LOGIT / float(logit))


def _as_published(model: Any) -> dict[str, torch.Tensor]:
    """The generators read the names and shapes of the published files, which for two families are not transformers'."""
    kind = model.config.model_type
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder, save_original_format=not kind.startswith("qwen3_5"))  # its experts are stacked
        tensors = load_file(Path(folder, SINGLE_FILE))
        return {
            name: (tensor.mT if kind == "qwen3_vl_moe" and ".experts." in name else tensor).contiguous()
            for name, tensor in tensors.items()
        }


if __name__ == "__main__":
    find_accelerator(Pool().accelerator).prepare_transformers()
    for argument in sys.argv[1:]:
        write_weights(TinyModel.model_validate_json(argument))
