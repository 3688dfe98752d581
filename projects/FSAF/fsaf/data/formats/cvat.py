"""CVAT's own XML, for images or for video: one file for a whole task or project."""

import re
from collections import defaultdict
from pathlib import Path
from typing import Any

from ..folder import Folder, split_and_subject
from ..records import Annotation, Box, LabelledImage, Split
from ..shapes import bounds, ellipse, join_parts, turned
from ..text import class_name, flag, listed_path, number, peek, read_xml, side
from .sheets import with_stumps

NO_AREA = ("points", "polyline", "skeleton")
IN_PARTS = ("polygon", "mask")  # Those of one group are one object.


def is_cvat(file: Path) -> bool:
    return bool(re.search(r"<annotations\b", peek(file)))


def evidence(folder: Folder) -> list[Path]:
    files = folder.files(".xml")
    return with_stumps(list(filter(is_cvat, files)), files, folder)


def read(file: Path, sheet: Split) -> None:
    root = read_xml(file, "annotations")
    for label in root.findall("meta//labels/label"):
        if label.findtext("type") not in ("tag", *NO_AREA):
            sheet.category_ids[class_name(label.findtext("name"))] = 0
    for element in root.findall("image"):
        with sheet.reading(file, f"image {element.get('name') or element.get('id')}"):
            size = side(element.get("width")), side(element.get("height"))
            image = _image(file, element.attrib["name"], size, element.get("subset", ""))
            shapes = [(shape.get("label"), shape) for shape in element if shape.tag != "tag"]
            _add(image, shapes, sheet)

    frames = defaultdict(list)
    for track in root.findall("track"):
        for shape in track:
            if not flag(shape.get("outside")):  # which marks where a track ends
                key = track.get("subset", ""), int(shape.attrib["frame"])
                frames[key].append((track.get("label"), shape))
    width, height = (side(root.findtext(f"meta//original_size/{x}")) for x in ("width", "height"))
    for (subset, frame), shapes in sorted(frames.items()):
        _add(_image(file, f"frame_{frame:06d}", (width, height), subset), shapes, sheet)


def _image(file: Path, name: str, size: tuple[int, int], subset: str) -> LabelledImage:
    name, (split, _) = listed_path(name), split_and_subject(subset)
    hint = "/".join(filter(None, ["images", listed_path(subset), name]))
    return LabelledImage(name, str(file), *size, hint=hint, split=split)


def _add(image: LabelledImage, shapes: list[tuple[str, Any]], sheet: Split) -> None:
    parts = []
    for place, (label, shape) in enumerate(shapes, 1):
        where = f"shape {place} of {image.file}"
        if shape.tag in NO_AREA:
            sheet.leave_out_shape(image.labels_file, f"{where}, a {shape.tag}")
            continue
        with sheet.reading(image.labels_file, where):
            box = _box(shape, 2 * max(image.width, image.height))
            grouped = shape.tag in IN_PARTS and shape.get("group_id", "0") != "0"
            group = shape.get("group_id") if grouped else None
            parts.append((Annotation(class_name(label), box, place), group))
    image.annotations = join_parts(parts)
    sheet.images.append(image)


def _box(shape: Any, most: int) -> Box:
    def numbers(*names: str) -> list[float]:
        return [number(shape.attrib[name], most) for name in names]

    degrees = number(shape.get("rotation") or 0, 360)
    if shape.tag == "box":
        x0, y0, x1, y1 = numbers("xtl", "ytl", "xbr", "ybr")
        return turned((x0, y0, x1, y1), degrees)
    if shape.tag == "ellipse":
        x, y, radius_x, radius_y = numbers("cx", "cy", "rx", "ry")
        return ellipse(x, y, radius_x, radius_y, degrees)
    if shape.tag == "mask":
        x, y, width, height = numbers("left", "top", "width", "height")
        return x, y, x + width, y + height
    if shape.tag == "cuboid":
        corners = [corner + face for corner in ("tl", "bl", "tr", "br") for face in "12"]
        xs, ys = (numbers(*(axis + corner for corner in corners)) for axis in "xy")
        return bounds(zip(xs, ys, strict=True))
    if shape.tag == "polygon":
        points = (point.split(",") for point in shape.attrib["points"].strip("; ").split(";"))
        return bounds((float(x), float(y)) for x, y in points)
    raise ValueError(f"it is a <{shape.tag}>; draw a box, polygon, ellipse or mask")
