"""`fsaf.train`, and the same job from a config alone, as `train_net.py` runs it."""

import shlex
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

from ..checkpoint import Checkpoint, open_checkpoint, resumable_checkpoint
from ..config import default_device, load_config
from ..console import logger, speaking
from ..data import Dataset, load_dataset
from ..errors import UserError
from ..planning import Plan, Purpose, Request, prepare_training
from ..training import Cluster, Trainer
from ..training.run_folder import CONFIG, refuse_to_overwrite
from .options import Settings, output_folder, with_options

SIZES = {"fast": "fsaf_plus_fast", "accurate": "fsaf_plus_accurate"}
DEFAULT_CONFIG = SIZES["accurate"]


@speaking()
def train(
    data: str | Path,
    *,
    size: str | None = None,
    config: str | Path | None = None,
    epochs: int | None = None,
    batch: int | None = None,
    image_size: int | None = None,
    minutes: float | None = None,
    device: str | int | None = None,
    output: str | Path | None = None,
    resume: bool = False,
    num_gpus: int = 1,
    num_machines: int = 1,
    machine_rank: int = 0,
    dist_url: str = "auto",
    settings: Settings | None = None,
) -> Path:
    """Train a detector on a dataset's folder or annotation file, and return the run's folder.

    Args:
        size: "fast" or "accurate". The default is "accurate", or the recipe of the detector in
            MODEL.WEIGHTS.
        config: in place of a size, a shipped config's name or a yaml file.
        image_size: the longer side of the network's input. By default it suits the objects.
        minutes: end within this time, with the learning rate fully decayed.
        output: the run's folder. By default it is a new one under runs/.
        settings: config keys, such as {"SOLVER.BASE_LR": 0.001}.
    """
    if minutes is not None and not minutes > 0:
        raise UserError(f"minutes must be above 0, not {minutes!r}.")
    if size is not None:
        if size not in SIZES:
            raise UserError(f"The size is {' or '.join(SIZES)}, not {size!r}.")
        if config:
            raise UserError("--size and --config each choose the recipe. Give only one.")
        config = SIZES[size]
    deadline = time.time() + 60 * minutes if minutes else None
    settings = with_options(settings, device, batch, epochs, output)
    request = Request(load_config(config) if config else None, settings, image_size, own_data=True)
    if resume and not request.get("OUTPUT_DIR"):
        raise UserError("--resume needs --output, the folder of the run to continue.")
    dataset = load_dataset(data)
    name = (dataset.path if dataset.path.is_dir() else dataset.path.parent).name
    folder = output_folder(request.get("OUTPUT_DIR"), name)
    cluster = Cluster(num_gpus, num_machines, machine_rank, dist_url)
    run_training(request, folder, resume, cluster, dataset, deadline)
    return folder


@speaking()
def run_training(
    request: Request,
    folder: Path,
    resume: bool,
    cluster: Cluster,
    dataset: Dataset | None = None,
    deadline: float | None = None,
) -> None:
    cluster.check(request.get("MODEL.DEVICE", default_device()))
    if not resume:
        refuse_to_overwrite(folder)
    request = replace(request, settings={**request.settings, "OUTPUT_DIR": str(folder)})
    last = resumable_checkpoint(folder) if resume else None
    if last and last.is_ours:
        plan = prepare_training(request, last, Purpose.RESUME, cluster.processes, dataset)
    else:
        request, start = _with_recipe(request, folder if resume else None)
        plan = prepare_training(request, start, Purpose.TRAIN, cluster.processes, dataset)
    cluster.run(partial(_train, plan, resume, deadline), plan.cfg.MODEL.DEVICE)
    if cluster.machine_rank == 0:
        logger.info(f"Next: fsaf predict {shlex.quote(str(folder))} IMAGE_OR_FOLDER")


def _with_recipe(request: Request, begun: Path | None) -> tuple[Request, Checkpoint | None]:
    """The user's config; else one that fits the detector in MODEL.WEIGHTS; else the default."""
    if request.config is not None:
        return request, None
    if begun and (begun / CONFIG).is_file():  # Before its first checkpoint, a run has only this.
        config = load_config(begun / CONFIG)
        return replace(request, config=config), None
    weights = request.get("MODEL.WEIGHTS")
    start = open_checkpoint(str(weights)) if weights else None
    if start and start.is_ours:
        return request, start
    name = DEFAULT_CONFIG
    if start and start.is_detector:  # Detectron2's RetinaNet
        name = "fsaf_R_50_FPN_1x"
    return replace(request, config=load_config(name)), start


def _train(plan: Plan, resume: bool, deadline: float | None) -> None:
    trainer = Trainer(plan, deadline)
    trainer.resume_or_load(resume)
    trainer.train()
