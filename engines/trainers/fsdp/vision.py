"""Turns the images of a packed row into what a Qwen language model reads: embeddings, and positions on three axes."""

from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from reprise.engines.trainers.ops.packing import Packed


class Vision:
    def __init__(self, model: Any, folder: Path) -> None:
        self._model = model.base_model
        self._folder = folder

    def inputs(self, packed: Packed, part: slice) -> dict[str, Any]:
        """For this rank's part of the row. An image that several responses share is encoded once."""
        embeddings = self._model.get_input_embeddings()(packed.token_ids[None, part]) + self._touch_tower()
        files = list(dict.fromkeys(file for group in packed.groups for file in group.images))
        if not files:
            return {"inputs_embeds": embeddings, "position_ids": packed.positions[None, part]}
        pixels, grids = (each.to(embeddings.device) for each in self._patches(files))
        seen = self._model.get_image_features(pixels, grids, return_dict=True)
        sizes = [len(each) for each in seen.pooler_output]
        rows = dict(zip(files, torch.arange(sum(sizes), device=embeddings.device).split(sizes), strict=True))
        positions, sources = self._lay_out(packed, rows, dict(zip(files, grids, strict=True)))
        is_image = sources[part] >= 0
        own = sources[part][is_image]
        features = torch.cat(seen.pooler_output)[own].to(embeddings.dtype)
        inputs = {
            "inputs_embeds": embeddings.masked_scatter(is_image[None, :, None], features),
            "position_ids": positions[:, None, part],
        }
        if deeper := getattr(seen, "deepstack_features", None):  # Qwen3-VL adds these to its first layers' outputs
            inputs |= {"visual_pos_masks": is_image[None], "deepstack_visual_embeds": [each[own] for each in deeper]}
        return inputs

    def _lay_out(
        self, packed: Packed, rows: dict[str, torch.Tensor], grids: dict[str, torch.Tensor]
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Each token's position, and its row among the images' features, or -1."""
        positions, sources, start = packed.positions.repeat(3, 1), torch.full_like(packed.positions, -1), 0
        for group in packed.groups:
            responses = start + len(group.prompt) - 1
            if group.images:
                prompt = packed.token_ids[None, start : responses + 1]
                is_image = prompt == self._model.config.image_token_id
                own_grids = torch.stack([grids[file] for file in group.images])
                own, shift = self._model.get_rope_index(
                    prompt, mm_token_type_ids=is_image.int(), image_grid_thw=own_grids
                )
                positions[:, start:responses] = own[:, 0, :-1]
                positions[:, responses : start + group.tokens] += shift[0]
                sources[start : responses + 1][is_image[0]] = torch.cat([rows[file] for file in group.images])
            start += group.tokens
        return positions, sources

    def _touch_tower(self) -> Any:
        """Zero. Ranks reduce their gradients together, so one whose row has no image must have the tower's too."""
        return sum(0 * each.flatten()[0] for each in self._model.visual.parameters() if each.requires_grad)

    def _patches(self, files: list[str]) -> tuple[torch.Tensor, torch.Tensor]:
        from PIL import Image

        result = self._processor([Image.open(file) for file in files], return_tensors="pt")
        return result["pixel_values"], result["image_grid_thw"]

    @cached_property
    def _processor(self) -> Any:
        from transformers import AutoImageProcessor

        return AutoImageProcessor.from_pretrained(self._folder)
