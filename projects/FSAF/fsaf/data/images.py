"""The one way in which an image file becomes pixels, in training and in prediction."""

import io
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import IO, NamedTuple

import cv2
import numpy as np
import pillow_heif
import simplejpeg
import torch
from PIL import ExifTags, Image, UnidentifiedImageError
from torch import Tensor

from ..errors import UserError
from ..path_manager import PathManager
from .pixels import as_seen, pillow_pixels, upright

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".webp", ".tif", ".tiff"),
    *(".gif", ".heic", ".heif", ".avif", ".jp2", ".ppm", ".pgm"),
)
MAX_PIXELS = 1_000_000_000
MOST_SPARE_BYTES = 64  # that a camera leaves unused after a JPEG's pixels, padding aside
_DAMAGED = "is not an image, or is damaged. Replace or remove it"
_JPEG = ("JPEG", "MPO")
# What libjpeg and simplejpeg say of whole images that are only unusual.
_QUIRKS = re.compile(
    "extraneous bytes|JFIF|Adobe|ICC|Invalid SOS parameters|Inconsistent progression|subsampling"
    "|color ?(space|conversion)|precision|lossless",
    re.IGNORECASE,
)
_REDUCED = {
    1: cv2.IMREAD_COLOR,
    2: cv2.IMREAD_REDUCED_COLOR_2,
    4: cv2.IMREAD_REDUCED_COLOR_4,
    8: cv2.IMREAD_REDUCED_COLOR_8,
}
_PILLOWS_LIMIT = threading.Lock()


class Header(NamedTuple):
    width: int  # as stored
    height: int
    orientation: int  # its EXIF tag
    opened: Image.Image

    @property
    def turned(self) -> bool:
        """Whether the tag swaps width and height."""
        return self.orientation in (5, 6, 7, 8)


def read_image(
    file: str | Path, size: tuple[int, int] | None = None, reduction: int = 1
) -> np.ndarray:
    """(H, W, 3) uint8 BGR, upright by its EXIF tag, and as `pixels.as_seen` shows it.

    Args:
        size: the height and width on which boxes were drawn. The tag is left aside if only the
            image as stored has this size.
        reduction: 2, 4 or 8 lets a JPEG come that many times smaller, which is quicker.
    """
    try:
        with PathManager.open(str(file), "rb") as stream:
            data = stream.read()
        header = read_header(io.BytesIO(data))
        width, height = header.width, header.height
        as_stored = header.turned and width != height and size == (height, width)
        reduction = reduction if header.opened.format in _JPEG else 1
        image = decode(data, header._replace(orientation=1) if as_stored else header, reduction)
    except UserError as error:
        raise UserError(f"{file} {error}.") from None
    except OSError as error:
        raise UserError(f"Cannot read {file}: {error.strerror}.") from error
    if size and image.shape[:2] != tuple(-(-side // reduction) for side in size):
        width, height = (height, width) if header.turned else (width, height)
        raise UserError(
            f"{file} is {width}×{height}, but its annotations say "
            f"{size[1]}×{size[0]}. Use the image that was labelled, or correct the annotations."
        )
    return image


def from_pillow(image: Image.Image) -> np.ndarray:
    """The array that `read_image` gives for the same image in a file."""
    pixels = as_seen(pillow_pixels(image))  # first, since loading a TIFF uses up its tag
    return upright(pixels, image.getexif().get(ExifTags.Base.Orientation, 1))


def read_header(stream: IO[bytes]) -> Header:
    """What a file says of itself, with no pixel decoded."""
    with _damage_as_error(), _without_pillows_limit():
        try:
            opened: Image.Image = Image.open(stream)
        except UnidentifiedImageError:  # Registering the plugin would change the caller's Pillow.
            stream.seek(0)
            opened = pillow_heif.HeifImageFile(stream)
        # A PNG would be decoded whole in search of a tag that its header lacks.
        tagged = opened.format != "PNG" or "exif" in opened.info
        orientation = opened.getexif().get(ExifTags.Base.Orientation, 1) if tagged else 1
    if opened.width * opened.height > MAX_PIXELS:
        raise UserError(f"has over {MAX_PIXELS:,} pixels, the limit. Cut it into tiles")
    # Both libraries turn a TIFF by themselves.
    return Header(*opened.size, 1 if opened.format == "TIFF" else orientation, opened)


def decode(data: bytes, header: Header, reduction: int = 1) -> np.ndarray:
    """Upright BGR. Only a JPEG is reduced."""
    opened = header.opened
    with _damage_as_error():
        if opened.format in _JPEG:
            pixels = _decode_jpeg(data, header, reduction)
        elif _suits_opencv(opened):
            pixels = _with_opencv(data, cv2.IMREAD_UNCHANGED)
            if pixels.ndim == 3 and not opened.has_transparency_data:
                pixels = pixels[..., :3]  # A fourth band may be infrared.
        else:
            # Pillow checks a TIFF's size again as it loads.
            with _without_pillows_limit() if opened.format == "TIFF" else nullcontext():
                opened.load()
            pixels = pillow_pixels(opened)
    return upright(as_seen(pixels), header.orientation)


def _suits_opencv(opened: Image.Image) -> bool:
    """OpenCV needs less memory, and keeps all 16 bits of colour. Pillow knows more layouts."""
    if opened.has_transparency_data:
        return (opened.format, opened.mode) == ("PNG", "RGBA")
    return opened.format in ("PNG", "TIFF", "BMP", "WEBP", "PPM") and opened.mode in ("RGB", "L")


def _decode_jpeg(data: bytes, header: Header, reduction: int) -> np.ndarray:
    """Unlike OpenCV, simplejpeg passes on libjpeg's warnings, which alone show inner damage."""
    height, width = (-(-side // reduction) for side in (header.height, header.width))
    try:
        least = {"min_height": height, "min_width": width} if reduction > 1 else {}
        pixels = simplejpeg.decode_jpeg(data, "BGR", **least)
        if pixels.shape[:2] == (height, width) and header.opened.mode != "CMYK":
            return pixels
    except ValueError as warning:
        if _shows_damage(str(warning), data):
            raise
    return _with_opencv(data, _REDUCED[reduction] | cv2.IMREAD_IGNORE_ORIENTATION)


def _shows_damage(warning: str, data: bytes) -> bool:
    """Many cameras write whole images with an odd header, or with a few bytes to spare."""
    if spare := re.search(r"(\d+) extraneous bytes before marker 0xd[0-79]", warning):
        end = data.rfind(b"\xff\xd9")
        return len(data[end - int(spare[1]) : end].strip(b"\0\xff")) > MOST_SPARE_BYTES
    return not _QUIRKS.search(warning)


def _with_opencv(data: bytes, flags: int) -> np.ndarray:
    pixels = cv2.imdecode(np.frombuffer(data, np.uint8), flags)
    if pixels is None:
        raise UserError(_DAMAGED)
    return pixels


@contextmanager
def _damage_as_error() -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, SyntaxError, EOFError, RuntimeError, cv2.error):
        raise UserError(_DAMAGED) from None


@contextmanager
def _without_pillows_limit() -> Iterator[None]:
    """It is a global, and below the size of aerial images."""
    with _PILLOWS_LIMIT:
        limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
        try:
            yield
        finally:
            Image.MAX_IMAGE_PIXELS = limit


def to_model_input(pixels: np.ndarray) -> Tensor:
    """(H, W, 3) as a (3, H, W) tensor of its own, which in memory stays channels-last."""
    return torch.from_numpy(pixels.copy()).permute(2, 0, 1)
