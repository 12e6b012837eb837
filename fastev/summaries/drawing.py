"""Boxes and captions on pictures. Needs pillow."""

from __future__ import annotations

import math
import textwrap
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from fastev.inputs.arrays import Array
from fastev.summaries.images import picture

LONGEST_LABEL = 500
_CAPTION_POINTS, _LINE_HEIGHT, _PADDING = 14, 17, 4
_LEAST_TILE = 64
_LEAST_LINE = 20  # Characters.
_FAR = 10_000  # Pixels outside a picture. Further corners are moved here, to bound the drawing.


def drawable(text: str) -> str:
    """Pillow's font would draw the same empty box for most of what is not ASCII, so escape that."""
    return text.encode("ascii", "backslashreplace").decode()


def draw_boxes(image: Image.Image, boxes: Array, labels: Sequence[str] | None) -> None:
    """Outline each (left, top, right, bottom) in red, with its label in the lower left corner."""
    pen, font = ImageDraw.Draw(image), ImageFont.load_default()
    corners = np.clip(boxes[:, :4].astype(np.float64), -_FAR, max(image.size) + _FAR).tolist()
    for number, (x0, y0, x1, y1) in enumerate(corners):
        pen.line([x0, y0, x0, y1, x1, y1, x1, y0, x0, y0], "red", width=2)
        if labels and (label := " ".join(labels[number].splitlines())):
            left, top, right, bottom = font.getbbox(label)
            inset = math.ceil((bottom - top) / 20)
            y = y1 - (bottom - top) - inset
            pen.rectangle([x0, y - inset, x0 + right - left, y1], "red")
            pen.text((x0 + inset, y), label, "black", font)


def captioned_bytes(batch: Array, captions: Sequence[str]) -> int:
    """About how much memory `captioned` needs."""
    count, height, width, _ = batch.shape
    lines = max(len(text) // _LEAST_LINE + len(text.splitlines()) for text in captions)
    cell_height = max(height, 2 * _LEAST_TILE) + lines * _LINE_HEIGHT
    return int(4 * count * max(width, 2 * _LEAST_TILE) * cell_height)


def captioned(batch: Array, captions: Sequence[str], columns: int) -> Image.Image:
    """A grid of RGB or RGBA tiles on white, each above its caption.

    Small tiles are enlarged by a whole factor, so that they do not vanish beside the text.
    """
    count, height, width, channels = batch.shape
    zoom = -(-_LEAST_TILE // max(height, width))
    height, width = height * zoom, width * zoom
    font = ImageFont.load_default(_CAPTION_POINTS)
    wrapped = [_lines(caption, max(width // 8, _LEAST_LINE)) for caption in captions]
    widest = max((font.getlength(line) for lines in wrapped for line in lines), default=0)
    cell_width = max(width, math.ceil(widest)) + 2 * _PADDING
    cell_height = height + _LINE_HEIGHT * max(map(len, wrapped)) + 2 * _PADDING
    size = (columns * cell_width, -(-count // columns) * cell_height)
    sheet = Image.new("RGB" if channels == 3 else "RGBA", size, "white")
    pen = ImageDraw.Draw(sheet)
    for number, (tile, lines) in enumerate(zip(batch, wrapped, strict=True)):
        row, column = divmod(number, columns)
        middle, top = column * cell_width + cell_width // 2, row * cell_height + _PADDING
        enlarged = picture(tile).resize((width, height), Image.Resampling.NEAREST)
        sheet.paste(enlarged, (middle - width // 2, top))
        for index, line in enumerate(lines):
            pen.text((middle, top + height + 1 + index * _LINE_HEIGHT), line, "black", font, "ma")
    return sheet


def _lines(caption: str, width: int) -> list[str]:
    return [line for part in caption.splitlines() for line in textwrap.wrap(part, width)]
