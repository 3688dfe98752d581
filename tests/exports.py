"""Writes a small dataset in each layout, as the labelling tools do, and reads any back.

A dataset is {split: {image's name: ((width, height), [(class, (x0, y0, x1, y1))])}}.
"""

import json
from pathlib import Path
from xml.sax.saxutils import escape

import numpy as np
import pytest
from detectron2.data import DatasetCatalog, MetadataCatalog
from PIL import Image

import fsaf

SAMPLE = {
    "train": {
        "první kočka": ((64, 48), [("žába", (4, 6, 20.5, 30)), ("007", (10, 10, 64, 48))]),
        "b.1": ((40, 60), [("no", (0, 0, 8, 9)), ("猫 & <i>", (3, 20, 30, 50))]),
        "empty": ((32, 32), []),
    },
    "val": {"c": ((50, 50), [("007", (5, 5, 25, 45))])},
}


def write(file, text):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text, encoding="utf-8")


def save_image(file, size, **options):
    file.parent.mkdir(parents=True, exist_ok=True)
    noise = np.random.default_rng(list(str(file).encode()[-40:])).integers(
        256, size=(*size[::-1], 3)
    )
    Image.fromarray(noise.astype(np.uint8)).save(file, **options)


def classes_of(data):
    boxes = [box for images in data.values() for _, boxes in images.values() for box in boxes]
    return sorted({label for label, _ in boxes}, reverse=True) or ["unused"]


def coco_json(images, classes, prefix="", polygons=False):
    listed, annotations = [], []
    for index, (name, ((width, height), boxes)) in enumerate(images.items()):
        listed.append(
            {"id": index, "file_name": f"{prefix}{name}.jpg", "width": width, "height": height}
        )
        for label, (x0, y0, x1, y1) in boxes:
            shape = {"bbox": [x0, y0, x1 - x0, y1 - y0]}
            if polygons:
                shape = {"segmentation": [[x0, y0, x1, y0, x0, y0], [x0, y1, x1, y0, x0, y1]]}
            annotations.append(
                {"id": 0, "image_id": index, "category_id": classes.index(label), **shape}
            )
    categories = [{"id": index, "name": name} for index, name in enumerate(classes)]
    content = {"images": listed, "annotations": annotations, "categories": categories}
    return json.dumps(content, ensure_ascii=False, indent=1)


def voc_xml(name, size, boxes):
    sides = ("xmin", "ymin", "xmax", "ymax")
    objects = "".join(
        f"<object>\n<name>{escape(label)}</name>\n<difficult>0</difficult>\n<bndbox>"
        + "".join(f"<{side}>{x}</{side}>\n" for side, x in zip(sides, box, strict=True))
        + "</bndbox>\n<part><name>hand</name></part></object>\n"
        for label, box in boxes
    )
    size = f"<size><width>{size[0]}</width><height>{size[1]}</height></size>"
    return (
        f"<annotation>\n<filename>{escape(name)}.jpg</filename>\n{size}\n{objects}</annotation>\n"
    )


def yolo_rows(size, boxes, classes, polygons=False):
    rows = []
    for label, box in boxes:
        x0, y0, x1, y1 = (x / side for x, side in zip(box, size * 2, strict=True))
        values = (
            (x0, y0, x1, y0, x1, y1)
            if polygons
            else ((x0 + x1) / 2, (y0 + y1) / 2, x1 - x0, y1 - y0)
        )
        rows.append(" ".join(map(str, (classes.index(label), *values))) + "\n")
    return "".join(rows)


def labelme_json(name, size, boxes):
    shapes = []
    for index, (label, (x0, y0, x1, y1)) in enumerate(boxes):
        kind, points = [
            ("rectangle", [[x1, y0], [x0, y1]]),
            ("polygon", [[x0, y0], [x1, y0], [x1, y1]]),
            ("rectangle", [[x1, y1], [x0, y0]]),
        ][index % 3]
        shapes.append({"label": label, "points": points, "shape_type": kind, "group_id": None})
    content = {"shapes": shapes, "imagePath": f"..\\old\\{name}.jpg", "imageData": None}
    return json.dumps(
        content | {"imageWidth": size[0], "imageHeight": size[1]}, ensure_ascii=False, indent=1
    )


# Each layout: where a split's images go.
LAYOUTS = {
    "roboflow coco": "{split}",
    "cvat coco": "images/{split}",
    "classic voc": "JPEGImages",
    "labelimg voc": "{split}",
    "ultralytics yolo": "images/{split}",
    "roboflow yolo": "{split}/images",
    "labelimg yolo": "{split}",
    "labelme": "{split}",
}


def export(layout, data, root):
    classes = classes_of(data)
    for split, images in data.items():
        word = "valid" if split == "val" and "roboflow" in layout else split
        place = root / LAYOUTS[layout].format(split=word)
        for name, (size, boxes) in images.items():
            save_image(place / f"{name}.jpg", size)
            if "voc" in layout:
                folder = root / "Annotations" if layout == "classic voc" else place
                write(folder / f"{name}.xml", voc_xml(name, size, boxes))
            elif "yolo" in layout and boxes:
                folder = Path(
                    root, *(x.replace("images", "labels") for x in place.relative_to(root).parts)
                )
                write(
                    folder / f"{name}.txt",
                    yolo_rows(size, boxes, classes, layout == "roboflow yolo"),
                )
            elif layout == "labelme":
                write(place / f"{name}.json", labelme_json(name, size, boxes))
        if layout == "roboflow coco":
            write(place / "_annotations.coco.json", coco_json(images, classes))
        elif layout == "cvat coco":
            write(
                root / f"annotations/instances_{split}.json",
                coco_json(images, classes, polygons=True),
            )
        elif layout == "classic voc":
            write(root / f"ImageSets/Main/{split}.txt", "\n".join(images))
        elif layout == "labelimg yolo":
            write(place / "classes.txt", "\n".join(classes))
    if layout == "ultralytics yolo":
        names = "".join(
            f"  {index}: {name}\n" for index, name in reversed(list(enumerate(classes)))
        )
        write(
            root / "data.yaml",
            f"path: D:\\gone\ntrain: images/train\nval: images/val\ntest:\nnames:\n{names}",
        )
    elif layout == "roboflow yolo":
        paths = "train: ../train/images\nval: ../valid/images\ntest: ../test/images\n"
        write(root / "data.yaml", f"{paths}nc: {len(classes)}\nnames: {classes!r}\n")
    return root


def read_back(path):
    data = {}
    for split, name in fsaf.register_dataset(path).items():
        classes = MetadataCatalog.get(name).thing_classes
        data[split] = {
            Path(record["file_name"]).stem: (
                (record["width"], record["height"]),
                [
                    (classes[a["category_id"]], pytest.approx(a["bbox"], abs=1e-6))
                    for a in record["annotations"]
                ],
            )
            for record in DatasetCatalog.get(name)
        }
    return data
