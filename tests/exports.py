"""Writes a small dataset in each layout, as the labelling tools do, and reads any back.

A dataset is {split: {image's name: ((width, height), [(class, (x0, y0, x1, y1))])}}.
"""

import csv
import io
import json
import os
from pathlib import Path
from urllib.parse import quote
from xml.sax.saxutils import escape, quoteattr

import numpy as np
import pytest
from detectron2.data import DatasetCatalog, MetadataCatalog
from PIL import Image

import fsaf
from fsaf.data import load_dataset
from fsaf.report import describe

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
    noise = np.random.default_rng(list(os.fsencode(file)[-40:])).integers(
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
            (x0, y0, x1, y0, x1, y1, x0, y1)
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


def cvat_xml(data, classes):
    labels = "".join(f"<label><name>{escape(name)}</name></label>\n" for name in classes)
    text = f"<annotations>\n<meta><project><labels>\n{labels}</labels></project></meta>\n"
    for split, images in data.items():
        for name, ((width, height), boxes) in images.items():
            size = f'width="{width}" height="{height}"'
            text += f'<image name={quoteattr(name + ".jpg")} subset="{split.title()}" {size}>\n'
            for label, (x0, y0, x1, y1) in boxes:
                corners = f'xtl="{x0}" ytl="{y0}" xbr="{x1}" ybr="{y1}"'
                text += f"<box label={quoteattr(label)} {corners}/>\n"
            text += "</image>\n"
    return text + "</annotations>\n"


def label_studio_json(images, folder):
    tasks = []
    for name, ((width, height), boxes) in images.items():
        results = []
        for label, (x0, y0, x1, y1) in boxes:
            value = {"x": x0 / width, "y": y0 / height}
            value |= {"width": (x1 - x0) / width, "height": (y1 - y0) / height}
            value = {key: 100 * share for key, share in value.items()}
            size = {"original_width": width, "original_height": height}
            results.append(size | {"value": value | {"rectanglelabels": [label]}})
        address = "/data/local-files/?d=" + quote(f"{folder}/{name}.jpg")
        tasks.append({"annotations": [{"result": results}], "data": {"image": address}})
    return json.dumps(tasks, ensure_ascii=False, indent=1)


def csv_table(images):
    rows = [["filename", "width", "height", "class", "xmin", "ymin", "xmax", "ymax"]]
    for name, (size, boxes) in images.items():
        cells = [[label, *box] for label, box in boxes] or [[""] * 5]
        rows += [[f"{name}.jpg", *size, *rest] for rest in cells]
    csv.writer(text := io.StringIO(), lineterminator="\n").writerows(rows)
    return text.getvalue()


# Each layout: where a split's images go, and its labels. {day} is a name that tells no split.
LAYOUTS = {
    "roboflow coco": ("{word}", "{word}/_annotations.coco.json"),
    "cvat coco": ("images/{split}", "annotations/instances_{split}.json"),
    "home-made coco": ("shots/pets_{split}", "boxes/pets_{split}.json"),
    "classic voc": ("JPEGImages", "Annotations"),
    "labelimg voc": ("{split}", "{split}"),
    "listed voc": ("photos/{day}", "marks/{day}"),
    "ultralytics yolo": ("images/{split}", "labels/{split}"),
    "roboflow yolo": ("{word}/images", "{word}/labels"),
    "labelimg yolo": ("{split}", "{split}"),
    "darknet yolo": ("{day}/photos", "{day}/rows"),
    "configured yolo": ("store/images/{day}", "store/labels/{day}"),
    "labelme": ("{split}", "{split}"),
    "labelme apart": ("{split}/photos", "{split}/shapes"),
    "cvat xml": ("images/{title}", "annotations.xml"),
    "label studio": ("files/{day}", "{split}.json"),
    "roboflow csv": ("{word}", "{word}/_annotations.csv"),
    "tensorflow csv": ("images/{split}", "{split}_labels.csv"),
}
DAYS = {"train": "monday", "val": "tuesday", "test": "friday"}


def export(layout, data, root):
    classes = classes_of(data)
    for split, images in data.items():
        word = "valid" if split == "val" else split
        words = {"split": split, "word": word, "title": split.title(), "day": DAYS[split]}
        folder, labels = (pattern.format(**words) for pattern in LAYOUTS[layout])
        for name, (size, boxes) in images.items():
            save_image(root / folder / f"{name}.jpg", size)
            if "voc" in layout:
                write(root / labels / f"{name}.xml", voc_xml(name, size, boxes))
            elif "yolo" in layout and boxes:
                rows = yolo_rows(size, boxes, classes, layout == "roboflow yolo")
                write(root / labels / f"{name}.txt", rows)
            elif "labelme" in layout:
                write(root / labels / f"{name}.json", labelme_json(name, size, boxes))
        if "coco" in layout:
            write(root / labels, coco_json(images, classes, polygons=layout == "cvat coco"))
        elif "csv" in layout:
            write(root / labels, csv_table(images))
        elif layout == "label studio":
            write(root / labels, label_studio_json(images, folder))
        elif layout == "classic voc":
            write(root / f"ImageSets/Main/{split}.txt", "\n".join(images))
        elif layout in ("listed voc", "darknet yolo"):
            name = split if layout == "listed voc" else DAYS[split]
            write(root / f"lists/{name}.txt", "".join(f"D:/old/{folder}/{x}.jpg\n" for x in images))
        elif layout == "labelimg yolo":
            write(root / folder / "classes.txt", "\n".join(classes))
    for name, text in _files_for_all(layout, data, classes).items():
        write(root / name, text)
    return root


def _files_for_all(layout, data, classes):
    def stated(line):
        return "".join(line.format(split=x, day=DAYS[x]) + "\n" for x in data)

    if layout == "ultralytics yolo":
        names = "".join(f"  {n}: {name}\n" for n, name in reversed(list(enumerate(classes))))
        return {"data.yaml": f"path: D:\\gone\n{stated('{split}: images/{split}')}names:\n{names}"}
    if layout == "roboflow yolo":
        paths = "train: ../train/images\n" + "val: ../valid/images\n" * ("val" in data)
        names = f"nc: {len(classes)}\nnames: {classes!r}\n"
        return {"data.yaml": f"{paths}test: ../test/images\n{names}"}
    if layout == "configured yolo":
        paths = stated("{split}: images/{day}")
        return {"configs/pets.yaml": f"path: ../store\n{paths}names: {classes!r}\n"}
    if layout == "darknet yolo":
        settings = stated("{split} = data/lists/{day}.txt") + "names = cfg/kinds.names\n"
        return {"cfg/pets.data": settings, "cfg/kinds.names": "\n".join(classes)}
    return {"annotations.xml": cvat_xml(data, classes)} if layout == "cvat xml" else {}


def save(root, files):
    """Writes each file: text, bytes, JSON, or for None or a size an image, by default 100×100."""
    for name, content in files.items():
        if content is None or isinstance(content, tuple):
            save_image(root / name, content or (100, 100))
        elif isinstance(content, bytes):
            (root / name).write_bytes(content)
        else:
            write(root / name, content if isinstance(content, str) else json.dumps(content))
    return root


def boxes_in(root, part=""):
    """{split: {an image's path within `root`: [(class, box to two places)]}}"""
    dataset = load_dataset(root / part)
    return {
        name: {
            os.path.relpath(image.file, root): [
                (a.label, tuple(round(x, 2) for x in a.box)) for a in image.annotations
            ]
            for image in dataset.usable(name).images
        }
        for name in dataset.splits
    }


def images_in(root, part=""):
    return {split: " ".join(images) for split, images in boxes_in(root, part).items()}


def said_of(root):
    """What `fsaf check` prints."""
    return describe(load_dataset(root))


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
