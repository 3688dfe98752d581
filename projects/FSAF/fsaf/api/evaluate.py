"""`fsaf.evaluate`, and the same job from a config alone, as `train_net.py --eval-only` runs it."""

import json
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

from detectron2.evaluation import verify_results
from detectron2.utils import comm

from ..checkpoint import Checkpoint, find_model
from ..console import logger, logging_to, speaking
from ..data import Dataset, load_dataset
from ..data.records import SPLITS
from ..errors import UserError
from ..evaluation import Evaluator, Results, summary, write_results
from ..inference.loading import UNVALIDATED_THRESHOLD, trained_model
from ..outputs import owning
from ..planning import Plan, Request, prepare_evaluation
from ..report import REPORT_FILE, write_report
from ..training import Cluster, Trainer, run_folder
from .options import Settings, output_folder, with_options

_SPLIT_NAMES = {"training": "train", "valid": "val", "validation": "val", "testing": "test"}


@speaking()
def evaluate(
    model: str | Path,
    data: str | Path,
    *,
    split: str | None = None,
    image_size: int | None = None,
    device: str | int | None = None,
    output: str | Path | None = None,
    num_gpus: int = 1,
    num_machines: int = 1,
    machine_rank: int = 0,
    dist_url: str = "auto",
    settings: Settings | None = None,
) -> Results:
    """Measure a model's COCO AP, and return what results.json holds.

    Args:
        model: a run folder (its best checkpoint, else its last), a checkpoint, or an ONNX export.
        split: "train", "val" or "test". By default it is val, else test, else the only one.
        output: the folder for the results and the report. By default it is a new one under runs/.
    """
    request = Request(None, with_options(settings, device, output=output), image_size)
    checkpoint, dataset = find_model(request.get("MODEL.WEIGHTS", model)), load_dataset(data)
    name = _SPLIT_NAMES.get(split or "", split or "")
    if name and (name not in SPLITS or name not in dataset.splits):
        raise UserError(f"{data} has no {split} split, only {' and '.join(dataset.splits)}.")
    folder = output_folder(request.get("OUTPUT_DIR"), "eval")
    cluster = Cluster(num_gpus, num_machines, machine_rank, dist_url)
    return run_evaluation(request, checkpoint, folder, cluster, dataset, name)


@speaking()
def run_evaluation(
    request: Request,
    checkpoint: Checkpoint,
    folder: Path,
    cluster: Cluster,
    dataset: Dataset | None = None,
    split: str = "",
) -> Results:
    if run_folder.holds_a_run(folder):  # Its own results and report stay.
        folder = folder / "eval"
    request = replace(request, settings={**request.settings, "OUTPUT_DIR": str(folder)})
    plan = prepare_evaluation(request, checkpoint, dataset, split)
    if not plan.cfg.DATASETS.TEST:
        raise UserError("DATASETS.TEST is empty. Set it to a registered name or a path.")
    cluster.run(partial(_evaluate, plan), plan.cfg.MODEL.DEVICE)
    return {} if cluster.machine_rank else json.loads((folder / run_folder.RESULTS).read_bytes())


def _evaluate(plan: Plan) -> None:
    cfg, checkpoint, folder = plan.cfg, plan.checkpoint, Path(plan.cfg.OUTPUT_DIR)
    assert checkpoint
    with plan.data.in_use(), ExitStack() as stack:
        model, parts = trained_model(cfg, checkpoint), run_folder.evaluation_folders(cfg)
        if comm.is_main_process():
            names = [*map(Path, [run_folder.RESULTS, REPORT_FILE, run_folder.LOG])]
            names += run_folder.evaluation_files(cfg)
            outputs = stack.enter_context(owning(folder, "eval", names))
            stack.enter_context(outputs.growing(folder / run_folder.LOG))
            stack.enter_context(logging_to(folder / run_folder.LOG))
        heading = f"Evaluating {cfg.MODEL.WEIGHTS} on {', '.join(cfg.DATASETS.TEST)}."
        logger.info("\n".join([heading, *plan.resolved.describe()]))
        limit = cfg.TEST.DETECTIONS_PER_IMAGE
        evaluators = [
            Evaluator(source.name, parts[entry], limit, _threshold(entry, checkpoint))
            for entry, source in plan.data.test.items()
        ]
        results = Trainer.test(cfg, model, evaluators)
        if not comm.is_main_process():
            return
        write_results(results, folder)
        write_report(folder, parts, weights=cfg.MODEL.WEIGHTS)
        logger.info(summary(results) or "There are no labels to score against.")
        for part in parts.values():
            logger.info(
                f"Detections, as the COCO server takes them: {part}/coco_instances_results.json"
            )
        logger.info(f"Figures: {folder / run_folder.RESULTS}\nReport: {folder / REPORT_FILE}")
        verify_results(cfg, results)


def _threshold(entry: str, checkpoint: Checkpoint) -> float | None:
    """Only a validation split may tune the confidence threshold. Others take the model's own."""
    if entry.endswith("#val"):
        return None
    stored = checkpoint.display_threshold
    return UNVALIDATED_THRESHOLD if stored is None else stored
