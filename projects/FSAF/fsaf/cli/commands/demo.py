"""`fsaf demo`: training and prediction on generated scenes."""

from argparse import Namespace

from ...api.options import output_folder, with_options
from ...api.predict import predict
from ...api.train import train
from ...config import as_overrides, load_config
from ...console import logger
from ...data.scenes import write_scenes
from ...errors import UserError
from ...outputs import Outputs
from ..options import settings_of

DEMO_SCENES = {"train": 2000, "val": 100}
DEMO_DRAWN = 8


def run(args: Namespace) -> None:
    settings = with_options(settings_of(args), output=args.output)
    folder = output_folder(settings.pop("OUTPUT_DIR", None), "demo")
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"{folder} is not empty. Choose another folder, or leave --output out.")
    load_config(
        "fsaf_demo", as_overrides(settings)
    )  # A slip is refused before anything is written.
    scenes = (folder / "scenes").absolute()
    logger.info(f"Generating {sum(DEMO_SCENES.values())} scenes in {folder / 'scenes'}.")
    for seed, (split, size) in enumerate(DEMO_SCENES.items()):
        write_scenes(scenes, split, size, seed)
    outputs = Outputs(folder.absolute(), "demo")
    for file in (file for file in scenes.rglob("*") if file.is_file()):
        outputs.record(file, content=file)  # so that they join no dataset around them
    train(scenes, config="fsaf_demo", output=folder, settings=settings)
    predict(folder, sorted((scenes / "val").iterdir())[:DEMO_DRAWN], folder)
    logger.info(
        "\nFor your own images, labelled in COCO, VOC, YOLO or another usual format:\n"
        "    fsaf train FOLDER --output runs/mine\n"
        "    fsaf predict runs/mine IMAGE\n"
        "In a checkout, put ./run in front of each."
    )
