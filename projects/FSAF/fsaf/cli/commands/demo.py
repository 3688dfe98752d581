"""`fsaf demo`: training and prediction on generated scenes."""

from argparse import Namespace

from ... import training
from ...api.predict import predict
from ...config import as_settings, load_config
from ...console import logger
from ...data.scenes import write_scenes
from ...errors import UserError
from ..options import output_folder

DEMO_SCENES = {"train": 2000, "val": 100}
DEMO_DRAWN = 8


def run(args: Namespace) -> None:
    folder = output_folder(args.output or as_settings(args.rest).get("OUTPUT_DIR"), "demo")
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
    training.train(cfg)
    predict(folder, sorted((scenes / "val").iterdir())[:DEMO_DRAWN], folder)
    logger.info(
        "\nFor your own images, labelled in COCO, VOC, YOLO or labelme format:\n"
        "    fsaf train FOLDER --output runs/mine\n"
        "    fsaf predict runs/mine IMAGE\n"
        "In a checkout, put ./run in front of each."
    )
