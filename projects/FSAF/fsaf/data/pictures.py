"""The one way in which a picture file becomes pixels, in training and in prediction."""

from pathlib import Path

import cv2
import numpy as np
import torch
from detectron2.utils.file_io import PathManager
from torch import Tensor

from ..errors import UserError

PICTURE_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff")


def read_picture(file: str | Path, size: tuple[int, int] | None = None) -> np.ndarray:
    """(H, W, 3) uint8 BGR, upright by its EXIF tag. Alpha is dropped; 16 bits are scaled to 8.

    Args:
        size: the height and width on which boxes were drawn. The tag is left aside if only the
            picture as stored has this size.
    """
    try:
        with PathManager.open(str(file), "rb") as stream:
            data = np.frombuffer(stream.read(), np.uint8)
        picture = cv2.imdecode(data, cv2.IMREAD_COLOR)
    except OSError as error:
        raise UserError(f"Cannot read {file}: {error.strerror}.") from error
    except cv2.error:
        picture = None
    if picture is None:
        raise UserError(f"{file} is not a picture, or is damaged. Replace or remove it.")
    if size is None or picture.shape[:2] == size:
        return picture
    stored = cv2.imdecode(data, cv2.IMREAD_COLOR | cv2.IMREAD_IGNORE_ORIENTATION)
    if stored is not None and stored.shape[:2] == size:
        return stored
    raise UserError(
        f"{file} is {picture.shape[1]}×{picture.shape[0]}, but its annotations say "
        f"{size[1]}×{size[0]}. Use the picture that was labelled, or correct the annotations."
    )


def to_model_input(bgr: np.ndarray, channel_order: str) -> Tensor:
    """(3, H, W) uint8 in the order of INPUT.FORMAT. In memory it stays channels-last."""
    pixels = cv2.cvtColor(bgr, cv2.COLOR_BGR2RGB) if channel_order == "RGB" else bgr.copy()
    return torch.from_numpy(pixels).permute(2, 0, 1)
