"""Text in any script that the system has a font for."""

import unicodedata
from functools import cache, lru_cache
from itertools import groupby
from pathlib import Path

import matplotlib
import numpy as np
from PIL import Image, ImageDraw, ImageFont

# It has accents, Greek and Cyrillic; OpenCV's and Pillow's own fonts do not.
_USUAL = str(Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf"))
_MARGIN = 2


@lru_cache(4096)
def rendered(text: str, size: int) -> np.ndarray:
    """(H, W) uint8: one line of black text on white."""
    runs = [
        ("".join(run), _font(file or _USUAL, size))
        for file, run in groupby(_printable(text), _font_with)
    ]
    ascent, descent = _font(_USUAL, size).getmetrics()
    width = sum(font.getlength(run) for run, font in runs)
    image = Image.new("L", (round(width) + 2 * _MARGIN, ascent + descent), 255)
    x: float = _MARGIN
    for run, font in runs:
        ImageDraw.Draw(image).text((x, ascent), run, fill=0, font=font, anchor="ls")
        x += font.getlength(run)
    return np.asarray(image)


def is_legible(text: str) -> bool:
    return all(map(_font_with, _printable(text)))


def _printable(text: str) -> str:
    return unicodedata.normalize("NFC", " ".join(text.split()))


@cache
def _font(file: str, size: int) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(file, size)


@cache
def _font_with(character: str) -> str | None:
    if character.isascii() or _has(_USUAL, character):
        return _USUAL
    return next((file for file in _system_fonts() if _has(file, character)), None)


def _has(file: str, character: str) -> bool:
    from matplotlib.ft2font import FT2Font

    try:
        font = FT2Font(file)
    except (OSError, RuntimeError):
        return False
    return font.scalable and font.get_char_index(ord(character)) > 0


@cache
def _system_fonts() -> list[str]:
    """Plain sans-serif faces first. Finding them takes a moment, so it waits for the need."""
    from matplotlib.font_manager import findSystemFonts

    def plainest_first(file: str) -> tuple[bool, bool, str]:
        name = Path(file).name.lower()
        styled = ("bold", "italic", "oblique", "light", "thin", "black", "medium")
        return any(style in name for style in styled), "sans" not in name, name

    # A "last resort" font has an empty box for every character.
    files = [file for file in findSystemFonts() if "lastresort" not in file.lower()]
    return sorted(files, key=plainest_first)
