"""The one way in which an image file becomes pixels, in training and in prediction."""

import io
import threading
from pathlib import Path
from typing import IO

import cv2
import numpy as np
import torch
from detectron2.utils.file_io import PathManager
from PIL import ExifTags, Image
from torch import Tensor

from ..errors import UserError

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".webp", ".tif", ".tiff")
MAX_PIXELS = 1_000_000_000
_DAMAGED = "is not an image, or is damaged. Replace or remove it"
_REDUCED = {
    1: cv2.IMREAD_COLOR,
    2: cv2.IMREAD_REDUCED_COLOR_2,
    4: cv2.IMREAD_REDUCED_COLOR_4,
    8: cv2.IMREAD_REDUCED_COLOR_8,
}
_PILLOWS_LIMIT = threading.Lock()


def read_image(
    file: str | Path, size: tuple[int, int] | None = None, reduction: int = 1
) -> np.ndarray:
    """(H, W, 3) uint8 BGR, upright by its EXIF tag. Alpha is dropped; 16 bits are scaled to 8.

    Args:
        size: the height and width on which boxes were drawn. The tag is left aside if only the
            image as stored has this size.
        reduction: 2, 4 or 8 lets a JPEG come that many times smaller, which is quicker.
    """
    try:
        with PathManager.open(str(file), "rb") as stream:
            data = stream.read()
        width, height, turned = stored_size(io.BytesIO(data))
        as_stored = turned and width != height and size == (height, width)
        reduction = reduction if data.startswith(b"\xff\xd8") else 1
        image = decode(data, _REDUCED[reduction] | as_stored * cv2.IMREAD_IGNORE_ORIENTATION)
    except UserError as error:
        raise UserError(f"{file} {error}.") from None
    except OSError as error:
        raise UserError(f"Cannot read {file}: {error.strerror}.") from error
    if size and image.shape[:2] != tuple(-(-side // reduction) for side in size):
        width, height = (height, width) if turned else (width, height)
        raise UserError(
            f"{file} is {width}×{height}, but its annotations say "
            f"{size[1]}×{size[0]}. Use the image that was labelled, or correct the annotations."
        )
    return image


def stored_size(stream: IO[bytes]) -> tuple[int, int, bool]:
    """From the header alone: width, height, and whether the EXIF tag swaps them."""
    with _PILLOWS_LIMIT:  # Its own is a global, and below the size of aerial images.
        limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
        try:
            header = Image.open(stream)
            # A PNG would be decoded whole in search of a tag that its header lacks.
            tagged = header.format != "PNG" or "exif" in header.info
            orientation = header.getexif().get(ExifTags.Base.Orientation) if tagged else None
        except (OSError, ValueError, SyntaxError):
            raise UserError(_DAMAGED) from None
        finally:
            Image.MAX_IMAGE_PIXELS = limit
    width, height = header.size
    if width * height > MAX_PIXELS:
        raise UserError(f"has over {MAX_PIXELS:,} pixels, the limit. Cut it into tiles")
    # Pillow has already turned a TIFF's size.
    return width, height, orientation in (5, 6, 7, 8) and header.format != "TIFF"


def decode(data: bytes, flags: int) -> np.ndarray:
    try:
        image = cv2.imdecode(np.frombuffer(data, np.uint8), flags)
    except cv2.error:
        image = None
    if image is None:
        raise UserError(_DAMAGED)
    return image


def to_model_input(pixels: np.ndarray) -> Tensor:
    """(H, W, 3) as a (3, H, W) tensor of its own, which in memory stays channels-last."""
    return torch.from_numpy(pixels.copy()).permute(2, 0, 1)
