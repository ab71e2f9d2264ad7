"""Generated images, and the conversations that are compared with transformers."""

from __future__ import annotations

import io
import random
from typing import Any

from PIL import Image, ImageDraw, ImageFont

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
STEPS = 4

Part = str | tuple[int, int]
"""A text, or the size of an image."""

QWEN_CASES: list[list[Part]] = [
    [(96, 64), "as it is"],
    ["enlarged", (68, 37), "and shrunk", (700, 333), "with text between"],
    [(80, 200), (150, 47), "two"],
]
SMOLVLM_CASES: list[list[Part]] = [[(301, 61), "Describe the image."]]


def mosaic(size: tuple[int, int]) -> Image.Image:
    """Blocks of seeded colours, whose edges tell one resizing filter from another."""
    width, height = size
    colours = random.Random(width * height).randbytes(3 * (width // 7 + 1) * (height // 7 + 1))
    blocks = Image.frombytes("RGB", (width // 7 + 1, height // 7 + 1), colours)
    return blocks.resize(size, Image.Resampling.NEAREST)


def sign(word: str, size: tuple[int, int] = (512, 128)) -> Image.Image:
    picture = Image.new("RGB", size, "white")
    ImageDraw.Draw(picture).text((size[0] / 2, size[1] / 2), word, "black", ImageFont.load_default(80), "mm")
    return picture


def saved(picture: Image.Image, kind: str = "png", **options: Any) -> bytes:
    file = io.BytesIO()
    picture.save(file, kind, **options)
    return file.getvalue()
