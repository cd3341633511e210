"""From a file of conversations to a gradient, against transformers. `CHAT_TEMPLATES=FOLDER` adds those templates."""

import os
import re
import shutil
from itertools import pairwise
from pathlib import Path

import pytest
import torch
import transformers

from reprise.artifacts.data.sets.datasets import read_dataset
from reprise.artifacts.data.sets.row_sets import RowSet
from reprise.artifacts.data.tokens.prompts import read_prompts, write_prompt_batches
from reprise.artifacts.data.tokens.tokenising import DatasetTokenizer
from reprise.artifacts.recipe.sections.data import Data
from reprise.artifacts.store.workspace import Workspace
from tests import reference, tiny_models
from tests.engines.trainers.batches import (
    FSDP,
    assert_same_gradients,
    trainers_gradients,
)
from tests.engines.trainers.layouts import slow
from tests.engines.trainers.ranks import SFT
from tests.files import write_rows

TEMPLATES = {"smollm2": None}
if folder := os.environ.get("CHAT_TEMPLATES"):
    TEMPLATES |= {file.stem: file.read_text() for file in sorted(Path(folder).glob("*.jinja"))}
SYSTEM = {"role": "system", "content": "You answer questions about a bank account, and nothing else."}
TURNS = ["What is my balance?", "It is 12 euros.", "And my limit?", "It is 500 euros."]
CHATS = [
    [SYSTEM, *({"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(turns))]
    for turns in (TURNS[:2], TURNS[2:], TURNS)
]


def transformers_loss(model, tokenizer):
    """The responses are found in the text of the whole conversation, after what the generation prompt supplies."""
    asked = tokenizer.apply_chat_template(CHATS[0][:2], tokenize=False, add_generation_prompt=True)
    reply = rf"<\|im_start\|>assistant\n(?:{re.escape(asked.rpartition('assistant' + chr(10))[2])})?(.*?<\|im_end\|>)"
    total, tokens = 0, 0
    for text in (tokenizer.apply_chat_template(chat, tokenize=False) for chat in CHATS):
        # A model never sees a token that spans the end of its prompt, so each piece is tokenised on its own.
        edges = [0, *(edge for found in re.finditer(reply, text, re.DOTALL) for edge in found.span(1))]
        pieces = [tokenizer.encode(text[start:end], add_special_tokens=False) for start, end in pairwise(edges)]
        ids = torch.tensor([[token for piece in pieces for token in piece]])
        counts = torch.tensor([number % 2 == 1 for number, piece in enumerate(pieces) for _ in piece])
        loss = model(input_ids=ids, labels=ids.where(counts, -100)).loss
        total, tokens = total + loss * counts.sum(), tokens + counts.sum()
    return total / tokens


@pytest.mark.parametrize("options", [{}, slow(FSDP)], ids=str)
@pytest.mark.parametrize("name", TEMPLATES)
def test_loss_and_gradients_equal_transformers(tmp_path, smollm, name, options):
    tokenizer, folder = transformers.PreTrainedTokenizerFast.from_pretrained(smollm), tmp_path / "model"
    config = transformers.Qwen3Config(**tiny_models.SHAPE | {"vocab_size": len(tokenizer)}, head_dim=16)
    tiny_models.save_all(tmp_path, {"model": config})
    tokenizer.chat_template = TEMPLATES[name] or tokenizer.chat_template
    tokenizer.save_pretrained(folder)
    shutil.copy(smollm / "tokenizer.json", folder)

    data = Data(train={"path": str(write_rows(tmp_path / "chats.jsonl", [{"messages": each} for each in CHATS]))})
    rows = RowSet("train", [read_dataset(data.train, supervised=True)])
    batches = rows.prompts(DatasetTokenizer(folder, data, Workspace(tmp_path)), tmp_path)
    write_prompt_batches((batch for _, batch in batches), tmp_path / "train.parquet")
    gradients, metrics = trainers_gradients(
        folder, list(read_prompts(tmp_path / "train.parquet")), algorithm=SFT, **options
    )

    loss = transformers_loss(model := reference.load(folder), tokenizer)
    assert metrics["loss"] == pytest.approx(loss.item(), rel=1e-5)
    assert_same_gradients(gradients, reference.gradients(model, loss))
