"""Detectron2's COCO evaluator, given ground truth that is clean and never stale."""

import contextlib
import io
import math
from pathlib import Path
from typing import Any

from detectron2 import _C
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.evaluation import COCOEvaluator
from detectron2.structures import BoxMode

from ..files import write_json
from .aspect_ratio import SHAPES, ap_by_aspect_ratio

Results = dict[str, Any]  # {"bbox": {"AP": ...}}, or one such dict for each data set


class Evaluator(COCOEvaluator):
    """Scores a registered data set, and leaves its files in `folder`."""

    def __init__(self, name: str, folder: Path, max_detections: int = 100) -> None:
        metadata = MetadataCatalog.get(name)
        if metadata.get("json_file") is None or metadata.get("own_category_ids"):
            name = _with_ground_truth(name, folder / "ground_truth.json")
        super().__init__(
            name,
            tasks=("bbox",),
            output_dir=str(folder),
            max_dets_per_image=max(100, max_detections),
            use_fast_impl=hasattr(_C, "COCOevalEvaluateImages"),
        )

    def evaluate(self, img_ids: Any = None) -> Results:
        with contextlib.redirect_stdout(io.StringIO()):  # pycocotools prints as it goes
            return super().evaluate(img_ids)

    def _derive_coco_results(self, coco_eval: Any, *args: Any, **kwargs: Any) -> dict[str, float]:
        results = super()._derive_coco_results(coco_eval, *args, **kwargs)
        if coco_eval is None:  # Nothing was found.
            return dict.fromkeys([*results, *SHAPES], 0.0)
        return results | ap_by_aspect_ratio(coco_eval)


def _with_ground_truth(name: str, file: Path) -> str:
    """Write a data set as COCO JSON, and return the name of metadata that points there."""
    records, metadata = DatasetCatalog.get(name), MetadataCatalog.get(name)
    labels = [a["category_id"] for record in records for a in record.get("annotations", [])]
    classes = metadata.get("thing_classes") or [str(n) for n in range(max(labels, default=0) + 1)]
    # Results keep the annotation file's own ids; classes that it lacks get spare ones.
    own = metadata.get("own_category_ids", {})
    spare = max(own.values(), default=0) + 1
    ids = [own.get(label, spare + index) for index, label in enumerate(classes)]

    annotations: list[dict[str, Any]] = []
    for record in records:
        for annotation in record.get("annotations", []):
            box = BoxMode.convert(annotation["bbox"], annotation["bbox_mode"], BoxMode.XYWH_ABS)
            x, y, width, height = map(float, box)
            annotations.append(
                {
                    "id": len(annotations) + 1,  # pycocotools takes id 0 to mean "unmatched"
                    "image_id": record["image_id"],
                    "category_id": ids[annotation["category_id"]],
                    "bbox": [x, y, width, height],
                    "area": float(annotation.get("area") or width * height),
                    "iscrowd": int(annotation.get("iscrowd") or annotation.get("difficult") or 0),
                }
            )
    images = [{"id": r["image_id"], "file_name": str(r["file_name"])} for r in records]
    categories = [{"id": n, "name": label} for n, label in zip(ids, classes, strict=True)]
    write_json(
        file, {"info": {}, "images": images, "annotations": annotations, "categories": categories}
    )

    alias = f"{name} as ground truth"
    MetadataCatalog.pop(alias, None)
    MetadataCatalog.get(alias).set(
        json_file=str(file),
        # pycocotools orders its table by id, and Detectron2 labels the rows with this list.
        thing_classes=[label for _, label in sorted(zip(ids, classes, strict=True))],
        thing_dataset_id_to_contiguous_id={n: index for index, n in enumerate(ids)},
    )
    return alias


def _per_data_set(results: Results) -> dict[str, dict[str, float]]:
    named = {"": results} if "bbox" in results else results
    return {name: scores["bbox"] for name, scores in named.items() if "bbox" in scores}


def headline_ap(results: Results) -> float:
    """The AP on the first data set, or NaN where there is none."""
    return next((scores["AP"] for scores in _per_data_set(results).values()), math.nan)


def summary(results: Results) -> str:
    lines = []
    for name, scores in _per_data_set(results).items():
        shown = [key for key in scores if "-" not in key and not math.isnan(scores[key])]
        lines.append("  ".join([name, *(f"{key} {scores[key]:.1f}" for key in shown)]).strip())
    return "\n".join(lines)


def write_results(results: Results, folder: Path) -> None:
    """Write results.json. JSON has no NaN, so a figure with no objects to measure is null."""

    def plain(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: plain(item) for key, item in value.items()}
        return None if math.isnan(value) else value

    write_json(folder / "results.json", plain(results))
