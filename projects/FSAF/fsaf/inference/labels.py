"""Writes detections as a dataset, with copies of the images, for a labelling tool to import."""

import csv
import io
import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote
from xml.etree.ElementTree import Element, SubElement, indent, tostring

import yaml

from ..data import IMAGE_SUFFIXES
from ..errors import UserError, some_of
from ..files import atomic_write, write_text
from ..outputs import Outputs
from .results import Result
from .sources import LABELS, Namer, Source, stem_of

_OWN_STEMS = ("annotations", "classes", "data", "label_config", "tasks")


class _Dataset(NamedTuple):
    folder: Path
    class_names: Sequence[str]
    model: str  # its name

    @property
    def credit(self) -> str:
        return f"Model-labelled by {self.model}"

    def write(self, name: str | Path, content: bytes) -> None:
        with atomic_write(self.folder / name, durable=False) as file:
            file.write(content)


class _Image(NamedTuple):
    file: Path  # its copy, within the dataset
    width: int  # upright
    height: int
    detections: list[dict[str, Any]]  # as in predictions.json


_Add = Callable[[_Image], None]


def stale_labels(outputs: Outputs, sources: Sequence[Source]) -> list[Path]:
    """The files of an earlier labels/. Anything else there would be read back with the new ones."""
    folder = outputs.folder / LABELS
    outputs.claim([f"{LABELS}/images/*", f"{LABELS}/labels/*"])  # Those must be folders.
    place = folder.resolve()
    if inside := [x for x in sources if isinstance(x, Path) and x.resolve().is_relative_to(place)]:
        raise UserError(f"The labels would replace {some_of(inside, 3)}. Choose another output.")
    files = (x for x in sorted(folder.rglob("[!.]*")) if x.is_symlink() or not x.is_dir())
    return outputs.claim(file.relative_to(outputs.folder) for file in files)


@contextmanager
def writing_labels(
    format: str, folder: Path, class_names: Sequence[str], model: str
) -> Iterator[Callable[[Result], None]]:
    dataset, unique = _Dataset(folder, class_names, _plain(model)), Namer(_OWN_STEMS)
    images_folder, writing = FORMATS[format]

    def add(result: Result) -> None:
        assert result.copy
        suffix, content = result.copy
        entry = result.entry
        stem = _plain(stem_of(result.source)).strip(". ") or "image"
        if Path(stem).suffix.lower() in IMAGE_SUFFIXES:  # a.jpg.xml would seem to label a.jpg
            stem = "_".join(stem.rsplit(".", 1))
        stem += f"-{entry['frame']:06d}" if "frame" in entry else ""
        dataset.write(file := Path(images_folder, unique(stem) + suffix), content)
        add_image(_Image(file, entry["width"], entry["height"], entry["detections"]))

    with writing(dataset) as add_image:
        yield add


def _plain(name: str) -> str:
    """Without what XML, UTF-8 or another system's paths cannot hold."""
    return re.sub(r"[\x00-\x1f\\\ud800-\udfff\ufffe\uffff]", "_", name)


def _json(value: Any) -> bytes:
    return json.dumps(value).encode()  # in ASCII, since many tools read in the system's encoding


def _xml(root: Element) -> bytes:
    indent(root)
    return tostring(root, "unicode").encode() + b"\n"


@contextmanager
def _coco(dataset: _Dataset) -> Iterator[_Add]:
    ids = {name: number for number, name in enumerate(dataset.class_names, 1)}
    images: list[dict[str, Any]] = []
    boxes = 0

    def add(image: _Image) -> None:
        nonlocal boxes
        size = {"width": image.width, "height": image.height}
        images.append({"id": len(images) + 1, "file_name": image.file.name, **size})
        for found in image.detections:
            x0, y0, x1, y1 = found["box"]
            width, height = round(x1 - x0, 2), round(y1 - y0, 2)
            annotation = {
                "id": (boxes := boxes + 1),
                "image_id": len(images),
                "category_id": ids[found["label"]],
                "bbox": [x0, y0, width, height],
                "area": round(width * height, 2),
                "segmentation": [],
                "iscrowd": 0,
                "score": found["score"],
            }
            file.write(b"," * (boxes > 1) + b"\n" + _json(annotation))

    categories = [{"id": number, "name": name, "supercategory": ""} for name, number in ids.items()]
    head = {"info": {"description": dataset.credit}, "licenses": [], "categories": categories}
    with atomic_write(dataset.folder / "annotations.json") as file:
        file.write(_json(head)[:-1] + b',\n"annotations": [')
        yield add
        file.write(b'\n],\n"images": ' + _json(images) + b"}\n")


@contextmanager
def _yolo(dataset: _Dataset) -> Iterator[_Add]:
    ids = {name: number for number, name in enumerate(dataset.class_names)}

    def add(image: _Image) -> None:
        rows, (width, height) = [], (image.width, image.height)
        for found in image.detections:
            x0, y0, x1, y1 = found["box"]
            centre = (x0 + x1) / 2 / width, (y0 + y1) / 2 / height
            shares = (f"{x:.7f}" for x in (*centre, (x1 - x0) / width, (y1 - y0) / height))
            rows.append(f"{ids[found['label']]} {' '.join(shares)}\n")
        dataset.write(f"labels/{image.file.stem}.txt", "".join(rows).encode())

    # Ultralytics insists on a "val". The same folder as "train" is its way to have none.
    layout = {"train": "images", "val": "images", "names": dict(enumerate(dataset.class_names))}
    text = yaml.safe_dump(layout, allow_unicode=True, sort_keys=False)
    write_text(dataset.folder / "data.yaml", f"# {dataset.credit}\n{text}")
    write_text(dataset.folder / "labels/classes.txt", "".join(f"{name}\n" for name in ids))
    yield add


@contextmanager
def _voc(dataset: _Dataset) -> Iterator[_Add]:
    def fill(parent: Element, **fields: Any) -> Element:
        for tag, value in fields.items():
            if isinstance(value, dict):
                fill(SubElement(parent, tag), **value)
            else:
                SubElement(parent, tag).text = str(value)
        return parent

    def add(image: _Image) -> None:
        root = fill(
            Element("annotation"),
            folder=dataset.folder.name,
            filename=image.file.name,
            source={"annotation": dataset.credit},
            size={"width": image.width, "height": image.height, "depth": 3},
            segmented=0,
        )
        for found in image.detections:
            fill(
                SubElement(root, "object"),
                name=found["label"],
                pose="Unspecified",
                truncated=0,
                difficult=0,
                score=found["score"],
                bndbox=dict(zip(("xmin", "ymin", "xmax", "ymax"), found["box"], strict=True)),
            )
        dataset.write(image.file.with_suffix(".xml"), _xml(root))

    yield add


@contextmanager
def _labelme(dataset: _Dataset) -> Iterator[_Add]:
    def add(image: _Image) -> None:
        shapes: list[dict[str, Any]] = [
            {
                "label": found["label"],
                "points": [found["box"][:2], found["box"][2:]],
                "group_id": None,
                "description": f"{dataset.credit}, with a score of {found['score']:.2f}",
                "shape_type": "rectangle",
                "flags": {},
            }
            for found in image.detections
        ]
        content: dict[str, Any] = {
            "version": "5.2.0",  # the first with descriptions
            "flags": {},
            "shapes": shapes,
            "imagePath": image.file.name,
            "imageData": None,
            "imageHeight": image.height,
            "imageWidth": image.width,
            "description": dataset.credit,
        }
        dataset.write(image.file.with_suffix(".json"), _json(content))

    yield add


@contextmanager
def _label_studio(dataset: _Dataset) -> Iterator[_Add]:
    tasks = 0

    def region(image: _Image, number: int, found: dict[str, Any]) -> dict[str, Any]:
        x0, y0, x1, y1 = found["box"]
        across, down = 100 / image.width, 100 / image.height
        box = {"x": x0 * across, "y": y0 * down}
        box |= {"width": (x1 - x0) * across, "height": (y1 - y0) * down}
        return {
            "id": f"box{number}",
            "type": "rectanglelabels",
            "from_name": "label",
            "to_name": "image",
            "original_width": image.width,
            "original_height": image.height,
            "image_rotation": 0,
            "score": found["score"],
            "value": {key: round(percent, 6) for key, percent in box.items()}
            | {"rotation": 0, "rectanglelabels": [found["label"]]},
        }

    def add(image: _Image) -> None:
        nonlocal tasks
        scores = [found["score"] for found in image.detections]
        prediction = {
            "model_version": dataset.model,
            "score": round(sum(scores) / max(1, len(scores)), 5),
            "result": [region(image, *pair) for pair in enumerate(image.detections, 1)],
        }
        address = f"/data/local-files/?d={quote(image.file.as_posix())}"
        task = {"data": {"image": address}, "predictions": [prediction]}
        file.write(b"," * (tasks > 0) + b"\n" + _json(task))
        tasks += 1

    view = Element("View")
    SubElement(view, "Image", name="image", value="$image")
    control = SubElement(view, "RectangleLabels", name="label", toName="image")
    for name in dataset.class_names:
        SubElement(control, "Label", value=name)
    dataset.write("label_config.xml", _xml(view))
    with atomic_write(dataset.folder / "tasks.json") as file:
        file.write(b"[")
        yield add
        file.write(b"\n]\n")


@contextmanager
def _csv(dataset: _Dataset) -> Iterator[_Add]:
    def as_text(cell: str) -> str:
        """A spreadsheet would run a cell that starts as a formula does."""
        return f"'{cell}" if re.match(r"'*[=+\-@\t\r]", cell) else cell

    def write(rows: Sequence[Sequence[Any]]) -> None:
        csv.writer(text := io.StringIO()).writerows(rows)
        file.write(text.getvalue().encode())

    def add(image: _Image) -> None:
        boxes = [[as_text(x["label"]), *x["box"], x["score"]] for x in image.detections]
        start = [as_text(image.file.name), image.width, image.height]
        write([start + box for box in boxes or [[""] * 6]])

    with atomic_write(dataset.folder / "annotations.csv") as file:
        write([["filename", "width", "height", "class", "xmin", "ymin", "xmax", "ymax", "score"]])
        yield add


# Each format's folder for the images, and its writer.
FORMATS: dict[str, tuple[str, Callable[[_Dataset], AbstractContextManager[_Add]]]] = {
    "coco": ("images", _coco),
    "yolo": ("images", _yolo),
    "voc": ("", _voc),
    "labelme": ("", _labelme),
    "label-studio": ("images", _label_studio),
    "csv": ("", _csv),
}
