"""Prompts with and without images, from a data file on, and what transformers makes of them with its own processor."""

import json

import torch
from PIL import Image
from transformers import AutoProcessor, Qwen2VLImageProcessorPil

from reprise.artifacts.data.sets.datasets import read_dataset
from reprise.artifacts.data.sets.row_sets import RowSet
from reprise.artifacts.data.tokens.prompts import read_prompts, write_prompt_batches
from reprise.artifacts.data.tokens.tokenising import DatasetTokenizer
from reprise.artifacts.recipe.sections.data import Data, TrainSource
from reprise.artifacts.store.workspace import Workspace
from tests import reference
from tests.pictures import noise

# The first two have the same tokens, and only their images differ.
ROWS = [
    ("say <image> 4", [(21, 30)]),
    ("say <image> 4", [(21, 30)]),
    ("say 5 6", []),
    ("<image> 7 <image>", [(90, 40), (9, 9)]),
]


class ImagePrompts:
    def __init__(self, folder, scratch):
        self.model = reference.load(folder)
        self._processor, self._scratch = AutoProcessor.from_pretrained(folder), scratch
        self._processor.image_processor = Qwen2VLImageProcessorPil.from_pretrained(folder)
        rows = [
            {"problem": text, "answer": 1, "images": [f"{row}-{n}.png" for n in range(len(sizes))]}
            for row, (text, sizes) in enumerate(ROWS)
        ]
        for row, (_, sizes) in zip(rows, ROWS, strict=True):
            for name, size in zip(row["images"], sizes, strict=True):
                (scratch / name).write_bytes(noise(size, name))
        (scratch / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
        source = TrainSource(path=str(scratch / "rows.jsonl"))
        tokenising = DatasetTokenizer(folder, Data(train=source), Workspace(scratch / "workspace"))
        batches = RowSet("train", [read_dataset(source)]).prompts(tokenising, scratch)
        write_prompt_batches((batch for _, batch in batches), scratch / "prompts.parquet")
        self.prompts = list(read_prompts(scratch / "prompts.parquet"))

    def logprobs(self, row, response, temperature):
        """From the user's own text and files."""
        text, sizes = ROWS[row]
        text = f"<user> {text} <end> <assistant>".replace("<image>", "<|vision_start|><|image_pad|><|vision_end|>")
        images = [Image.open(self._scratch / f"{row}-{n}.png") for n in range(len(sizes))]
        inputs = self._processor(text=text, images=images or None, return_tensors="pt")
        targets = torch.tensor([[*response]])
        assert inputs.input_ids[0].tolist() == self.prompts[row].token_ids
        whole = {
            "input_ids": torch.cat([inputs.input_ids, targets[:, :-1]], dim=1),
            "mm_token_type_ids": torch.cat([inputs.mm_token_type_ids, 0 * targets[:, :-1]], dim=1),
            "attention_mask": None,
        }
        self.model.model.rope_deltas = None  # it would keep those of the last prompt with images
        logits = self.model(**{**inputs, **whole}, use_cache=False).logits[0, -len(response) :]
        return (logits / temperature).log_softmax(dim=1).gather(1, targets.T)[:, 0]
