"""What each command does."""

from argparse import Namespace
from itertools import count
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode
from detectron2.data import DatasetCatalog

from .. import engine
from ..checkpoint import convert_mmdetection, find_checkpoint, stored_config
from ..config import apply_overrides, as_settings, default_device, load_config
from ..console import logger
from ..data import Dataset, load_dataset, registered_name
from ..data.folder import SPLIT_WORDS
from ..data.holdout import hold_out, repeat_hold_out
from ..data.mapper import Mapper
from ..data.scenes import write_scenes
from ..errors import UserError
from ..inference import Predictor, find_sources, predict_files
from ..modeling import FSAF
from ..modeling.settings import check_model_settings
from ..report import describe, plot_regions, problems_of, write_page
from .recipe import DEFAULT_CONFIGS, starting_config

HOLDOUT = "holdout"
DEMO_SCENES = {"train": 2000, "val": 100}
DEMO_DRAWN = 8


def check(args: Namespace) -> None:
    dataset = load_dataset(args.data)
    logger.info(describe(dataset))
    keys = load_config(DEFAULT_CONFIGS[default_device()], args.rest).INPUT
    page = _output_folder(args.output, "check") / "report.html"
    write_page(dataset, (keys.MIN_SIZE_TEST, keys.MAX_SIZE_TEST), page)
    logger.info(f"See {page}.")
    if errors := sum(problem.severity == "error" for problem in problems_of(dataset)):
        raise UserError(f"Mend the errors above ({errors} in all) before training.")


def train(args: Namespace) -> None:
    settings = as_settings(args.rest)
    output = args.output or settings.get("OUTPUT_DIR")
    if args.resume and not output:
        raise UserError("--resume needs --output, the folder of the run to continue.")
    dataset = load_dataset(args.data)
    name = (dataset.path if dataset.path.is_dir() else dataset.path.parent).name
    folder = _output_folder(output, name)
    if not args.resume:
        engine.refuse_to_overwrite(folder)
    overrides = [*(["SOLVER.EPOCHS", args.epochs] if args.epochs else []), *args.rest]
    cfg = engine.config_to_resume(folder, overrides) if args.resume else None
    # The data may have moved, but a run that validated on other data, or on none, keeps to that.
    validates = "DATASETS.TEST" not in settings and (
        cfg is None or cfg.DATASETS.TEST == cfg.DATASETS.TRAIN
    )
    if cfg is None:
        # Before its first checkpoint, a run has only written its config.
        begun = (
            folder / "config.yaml" if args.resume and (folder / "config.yaml").exists() else None
        )
        cfg = starting_config(args.config or begun, settings)
        apply_overrides(cfg, overrides)
    if "DATASETS.TRAIN" not in settings:
        cfg.DATASETS.TRAIN = (str(dataset.path),)
    if validates:
        cfg.DATASETS.TEST = (str(dataset.path),)
        if not {"train", "val"} <= set(dataset.splits):
            _validate_on_a_share(cfg, dataset, folder)
    cfg.OUTPUT_DIR = str(folder)
    engine.train(cfg, args.resume, _cluster(args))


def _cluster(args: Namespace) -> engine.Cluster:
    return engine.Cluster(args.num_gpus, args.num_machines, args.machine_rank, args.dist_url)


def _validate_on_a_share(cfg: CfgNode, dataset: Dataset, run: Path) -> None:
    parts = run.absolute() / HOLDOUT
    if count := hold_out(dataset.usable("train"), parts):
        cfg.DATASETS.TRAIN = cfg.DATASETS.TEST = (str(parts),)
        logger.info(f"There is no validation split. Holding out {count} pictures: see {parts}.")
    else:
        cfg.DATASETS.TEST = ()
        logger.info("There is no validation split, nor a picture to spare: no AP is measured.")


def evaluate(args: Namespace) -> None:
    checkpoint, dataset = find_checkpoint(args.model), load_dataset(args.data)
    cfg = stored_config(checkpoint)
    splits = dataset.splits
    split = SPLIT_WORDS.get(args.split, args.split) or ("val" if "val" in splits else "test")
    if args.split and split not in splits:
        raise UserError(f"{args.data} has no {args.split} split, only {' and '.join(splits)}.")
    cfg.DATASETS.TEST = (f"{dataset.path}#{split}" if len(splits) > 1 else str(dataset.path),)
    folder = _output_folder(args.output or as_settings(args.rest).get("OUTPUT_DIR"), "eval")
    if not args.split and len(splits) == 1:
        parts = folder.absolute() / HOLDOUT
        if repeat_hold_out(dataset.usable(split), checkpoint.parent / HOLDOUT, parts):
            logger.info("The model trained on most of this data, so only the rest is scored.")
            cfg.DATASETS.TEST = (str(parts / "val.json"),)
    apply_overrides(cfg, args.rest)
    cfg.OUTPUT_DIR = str(folder)
    logger.info(f"Evaluating {cfg.MODEL.WEIGHTS} on {', '.join(cfg.DATASETS.TEST)}.")
    engine.evaluate(cfg, cluster=_cluster(args))


def predict(args: Namespace) -> None:
    folder = _output_folder(args.output, "predict")
    sources = find_sources(args.rest, folder)
    threshold: Any = "display" if args.threshold is None else args.threshold
    predictor = Predictor(args.model, threshold, dict(args.set), args.tile)
    if args.show_levels and not isinstance(predictor.model, FSAF):
        raise UserError(f"--show-levels needs an FSAF model, and {args.model} is none.")
    predict_files(predictor, sources, folder, not args.no_draw, args.show_levels)


def export(args: Namespace) -> None:
    from ..inference.export import export_onnx  # ONNX takes a while to import.

    export_onnx(args.model, Path(args.file).expanduser(), as_settings(args.rest))


def convert(args: Namespace) -> None:
    convert_mmdetection(Path(args.checkpoint).expanduser(), Path(args.file).expanduser(), args.rest)


def explain(args: Namespace) -> None:
    predictor = Predictor(args.model, settings=as_settings(args.rest))
    cfg = predictor.cfg
    if not getattr(predictor.model, "fsaf_head", None):
        raise UserError(f"{args.model} has no anchor-free branch of FSAF, so it selects no levels.")
    check_model_settings(cfg)  # Unlike prediction, this needs the model's own selection rule.
    entry = Mapper(cfg, training=False).with_objects(_record(args, predictor.class_names))
    name, boxes = Path(entry["file_name"]).name, len(entry["instances"])
    if args.object > boxes:
        raise UserError(f"--object is {args.object}, but {name} has {boxes} boxes.")
    entry["instances"] = entry["instances"][args.object - 1]
    label = predictor.class_names[entry["instances"].gt_classes.item()]
    title = f"Object {args.object} of {name} ({label}) trains on the level where its cost is least"
    file = _output_folder(args.output, "explain") / f"{Path(name).stem}-{args.object}-levels.png"
    plot_regions(predictor.model, entry, title, file)
    logger.info(f"See {file}.")


def _record(args: Namespace, class_names: list[str]) -> dict[str, Any]:
    """The labelled picture that --picture names, from any split."""
    for split in load_dataset(args.data).splits:
        for record in DatasetCatalog.get(registered_name(args.data, split, class_names)):
            name = Path(record["file_name"]).name
            if name == Path(args.picture).name if args.picture else record["annotations"]:
                return record
    raise UserError(f"{args.data} lists no picture {args.picture or 'with a box'}.")


def demo(args: Namespace) -> None:
    folder = _output_folder(args.output or as_settings(args.rest).get("OUTPUT_DIR"), "demo")
    if folder.exists() and any(folder.iterdir()):
        raise UserError(f"{folder} is not empty. Choose another folder, or leave --output out.")
    cfg = load_config("fsaf_demo", args.rest)
    scenes = (folder / "scenes").absolute()
    logger.info(f"Generating {sum(DEMO_SCENES.values())} scenes in {folder / 'scenes'}.")
    for seed, (split, size) in enumerate(DEMO_SCENES.items()):
        write_scenes(scenes, split, size, seed)
    cfg.DATASETS.TRAIN, cfg.DATASETS.TEST = (
        (str(scenes / "train.json"),),
        (str(scenes / "val.json"),),
    )
    cfg.OUTPUT_DIR = str(folder)
    engine.train(cfg)
    unseen = find_sources([scenes / "val"], folder)[:DEMO_DRAWN]
    predict_files(Predictor(folder, "display"), unseen, folder)
    logger.info(
        "\nFor your own pictures, labelled in COCO, VOC, YOLO or labelme format:\n"
        "    fsaf train FOLDER --output runs/mine\n"
        "    fsaf predict runs/mine PICTURE\n"
        "In a checkout, put ./run in front of each."
    )


def _output_folder(chosen: str | None, name: str) -> Path:
    """The folder that the user chose, or a new one under runs/."""
    if chosen:
        return Path(chosen).expanduser()
    candidates = (Path("runs", name if number == 1 else f"{name}-{number}") for number in count(1))
    return next(folder for folder in candidates if not folder.exists())


COMMANDS = {
    "demo": demo,
    "check": check,
    "train": train,
    "eval": evaluate,
    "predict": predict,
    "export": export,
    "convert": convert,
    "explain": explain,
}
