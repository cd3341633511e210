"""How a vision-language model takes images: their size, and the tokens that stand for them. Needs no torch."""

import io
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from reprise.artifacts.data.parsing.images import FORMATS
from reprise.artifacts.errors import InputError
from reprise.artifacts.files.model_files import read_json

ARCHITECTURES = ("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe")


def image_marks(model: Path) -> tuple[int, ...]:
    """The ids that start an image, fill it and end it, and that of a video. Empty for a text-only model."""
    config = read_json(model / "config.json") if (model / "config.json").exists() else {}
    names = ("vision_start", "image", "vision_end", "video") if config.get("model_type") in ARCHITECTURES else ()
    return tuple(config[f"{name}_token_id"] for name in names if f"{name}_token_id" in config)


@dataclass(frozen=True)
class ImageProcessor:
    marks: tuple[int, ...]
    token_side: int
    """In pixels."""
    fewest_pixels: int
    most_pixels: int

    @classmethod
    def of(cls, model: Path) -> "ImageProcessor":
        from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

        if not (marks := image_marks(model)):
            raise InputError(
                f"it has images, and the model takes none. Use one of {', '.join(ARCHITECTURES)}, "
                "or set `image_column: none`, beside `path`"
            )
        try:
            processor = Qwen2VLImageProcessorPil.from_pretrained(model)
        except OSError:
            raise InputError(f"{model} has no preprocessor_config.json. Copy it from the original model") from None
        size = processor.size
        return cls(marks, processor.patch_size * processor.merge_size, size["shortest_edge"], size["longest_edge"])

    def prepared(self, content: bytes, most_tokens: int | None) -> tuple[bytes, int]:
        """An upright RGB PNG in the size that the model reads, and its number of tokens. Raises ValueError.

        Libraries differ in how they turn, flatten and scale an image. After this, none of them has any of that to do.
        """
        from PIL import Image, ImageOps
        from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

        try:
            image = ImageOps.exif_transpose(Image.open(io.BytesIO(content), formats=FORMATS)).convert("RGBA")
        except (OSError, SyntaxError) as error:
            raise ValueError(f"its image is broken ({error}). Fix or remove the row") from None
        height, width = image.height, image.width
        for most in (min(self.most_pixels, (most_tokens or self.most_pixels) * self.token_side**2), self.most_pixels):
            height, width = smart_resize(height, width, self.token_side, min(self.fewest_pixels, most), most)
        on_white = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
        on_white.resize((width, height), Image.Resampling.BICUBIC).save(file := io.BytesIO(), "PNG", compress_level=1)
        return file.getvalue(), height * width // self.token_side**2

    def expanded(self, token_ids: list[int], sizes: Sequence[int]) -> list[int]:
        """With each image's one token repeated to its size. Raises ValueError."""
        if token_ids.count(self.marks[1]) != len(sizes) or self.marks[3] in token_ids:
            raise ValueError("its text has the tokens of more or fewer images than it has. Write <image> for each")
        remaining = iter(sizes)
        return [each for token in token_ids for each in [token] * (next(remaining) if token == self.marks[1] else 1)]
