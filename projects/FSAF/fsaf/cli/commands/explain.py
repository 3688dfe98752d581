"""`fsaf explain`: one object's cells and cost on each level."""

from argparse import Namespace
from pathlib import Path
from typing import Any

from ...api.options import output_folder
from ...console import logger
from ...data import load_dataset
from ...data.mapper import Mapper
from ...data.sources import Reader
from ...errors import UserError, counted
from ...inference import Predictor
from ...modeling.settings import check_model_settings
from ...outputs import owning
from ...report import plot_regions
from ..options import settings_of


def run(args: Namespace) -> None:
    predictor = Predictor(args.model, settings=settings_of(args))
    cfg = predictor.cfg
    if not getattr(predictor.model, "fsaf_head", None):
        raise UserError(f"{args.model} has no anchor-free branch of FSAF, so it selects no levels.")
    check_model_settings(cfg)  # Unlike prediction, this needs the model's own selection rule.
    entry = Mapper(cfg, training=False).with_objects(_record(args, predictor.class_names))
    name, boxes = Path(entry["file_name"]).name, len(entry["instances"])
    if args.object > boxes:
        raise UserError(f"--object is {args.object}, but {name} has {counted(boxes, 'box')}.")
    entry["instances"] = entry["instances"][args.object - 1]
    label = predictor.class_names[entry["instances"].gt_classes.item()]
    title = f"Object {args.object} of {name} ({label}) trains on the level where its cost is least"
    file = output_folder(args.output, "explain") / f"{Path(name).stem}-{args.object}-levels.png"
    with owning(file.parent, "explain", [file.name]):
        plot_regions(predictor.model, entry, title, file)
    logger.info(f"See {file}.")


def _record(args: Namespace, class_names: list[str]) -> dict[str, Any]:
    """The labelled image that --picture names, from any split."""
    dataset = load_dataset(args.data)
    for split in dataset.splits:
        for record in Reader(dataset).source(str(dataset.path), split, class_names).records:
            name = Path(record["file_name"]).name
            if name == Path(args.picture).name if args.picture else record["annotations"]:
                return record
    raise UserError(f"{args.data} lists no image {args.picture or 'with a box'}.")
