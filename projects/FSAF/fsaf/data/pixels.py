"""From pixels of any depth, with or without alpha, to the 8-bit colour that a person would see."""

import cv2
import numpy as np
from PIL import Image

LEAST_RANGE_USED = 0.25  # Deep pixels that span less of their type's range are stretched.
OUTLIER_SPAN = 4  # Lone pixels that widen the span this many times are a sensor's dead ones.
LIGHT_INK = 216  # Content that is brighter than this on average would vanish on white.


def as_seen(pixels: np.ndarray) -> np.ndarray:
    """(H, W, 3) uint8 BGR, from grey, BGR or BGRA of any type."""
    alpha = pixels[..., 3] if pixels.shape[2:] == (4,) else None
    colour = _eight_bits(pixels if alpha is None else pixels[..., :3])
    if colour.ndim == 2:
        return cv2.cvtColor(colour, cv2.COLOR_GRAY2BGR)
    colour = np.ascontiguousarray(colour)
    if alpha is None or alpha.min() == alpha.max():  # Some programs leave it all at 0.
        return colour
    return _on_a_background(colour, cv2.convertScaleAbs(alpha, alpha=255 / _white(alpha)))


def pillow_pixels(image: Image.Image) -> np.ndarray:
    """Grey of any depth as it is, and all else as BGR or BGRA."""
    if image.mode.startswith(("I", "F")):
        pixels = np.asarray(image)
        return pixels.astype(pixels.dtype.newbyteorder("="))
    if image.has_transparency_data:
        return cv2.cvtColor(np.asarray(image.convert("RGBA")), cv2.COLOR_RGBA2BGRA)
    return cv2.cvtColor(np.asarray(image.convert("RGB")), cv2.COLOR_RGB2BGR)


def upright(pixels: np.ndarray, orientation: int) -> np.ndarray:
    """Turned and mirrored as an EXIF orientation says."""
    if orientation in (5, 6, 7, 8):
        pixels = cv2.transpose(pixels)
    axis = {2: 1, 3: -1, 4: 0, 6: 1, 7: -1, 8: 0}.get(orientation)
    return pixels if axis is None else cv2.flip(pixels, axis, dst=pixels)


def _white(pixels: np.ndarray) -> float:
    return 1.0 if pixels.dtype.kind == "f" else 255.0 if pixels.dtype == np.uint8 else 65535.0


def _eight_bits(pixels: np.ndarray) -> np.ndarray:
    """Twelve-bit and thermal cameras fill so little of 16 bits that they would come out black."""
    if pixels.dtype == np.uint8:
        return pixels
    if pixels.dtype == np.uint16 and not (pixels % 257).any():  # 8 bits, widened
        return (pixels >> 8).astype(np.uint8)
    white, values = _white(pixels), pixels.astype(np.float32)
    known = np.isfinite(values)
    values[~known] = values[known].min() if known.any() else 0
    low, high = float(values.min()), float(values.max())
    smooth = cv2.medianBlur(values, 3)
    if 0 < OUTLIER_SPAN * float(np.ptp(smooth)) < high - low:
        low, high = float(smooth.min()), float(smooth.max())
    if low == high or (low >= 0 and high <= white and high - low >= LEAST_RANGE_USED * white):
        low, high = 0, white
    return cv2.convertScaleAbs(values.clip(low, high, out=values) - low, alpha=255 / (high - low))


def _on_a_background(colour: np.ndarray, alpha: np.ndarray) -> np.ndarray:
    """White, as viewers show it, or black behind content that is itself nearly white."""
    brightness = np.mean(cv2.mean(colour, mask=(alpha > alpha.max() // 2).astype(np.uint8))[:3])
    cover = cv2.cvtColor(alpha, cv2.COLOR_GRAY2BGR)
    shown = cv2.multiply(colour, cover, scale=1 / 255)
    return shown if brightness > LIGHT_INK else cv2.add(shown, 255 - cover)
