"""What the pages share. Users' names are set as HTML and never drawn, so any script shows."""

import base64
import io
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from jinja2 import Environment, PackageLoader
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ..errors import counted
from ..files import write_text

MOST_BOXES_DRAWN = 500


def render(template: str, file: Path, **values: Any) -> None:
    templates = Environment(loader=PackageLoader("fsaf.report", "templates"), autoescape=True)
    templates.filters["base64"] = lambda content: base64.b64encode(content).decode()
    templates.filters["counted"] = counted
    write_text(file, templates.get_template(template).render(**values))


def plot(draw: Callable[[Axes], None]) -> bytes:
    figure = Figure(figsize=(8, 4.4), layout="constrained")
    draw(figure.subplots())
    return as_png(figure, dpi=110)


def as_png(figure: Figure, dpi: int) -> bytes:
    figure.savefig(stream := io.BytesIO(), format="png", dpi=dpi)
    return stream.getvalue()


def thumbnail(bgr: np.ndarray, longest: int = 560) -> bytes:
    scale = min(1, longest / max(bgr.shape))
    size = [max(1, round(side * scale)) for side in bgr.shape[1::-1]]
    small = cv2.resize(bgr, size, interpolation=cv2.INTER_AREA)
    return cv2.imencode(".jpg", small, [cv2.IMWRITE_JPEG_QUALITY, 85])[1].tobytes()


def place_of(corners: Sequence[float], size: Sequence[int]) -> str:
    """The CSS that lays a box over an image of this height and width."""
    x0, y0, x1, y1 = 100 * np.divide(corners, [size[1], size[0]] * 2)
    return f"left:{x0:.2f}%;top:{y0:.2f}%;width:{x1 - x0:.2f}%;height:{y1 - y0:.2f}%"
