"""The one place that decides a job's settings.

    the user's request > the checkpoint > the data > the recipe

`start` lays the request over the checkpoint and the recipe. The rules below then decide what is
left to the data. None of them changes a key that the user set, unless its value asks for that,
as -1 or a number of epochs does.
"""

import math
from dataclasses import dataclass

from detectron2.modeling import META_ARCH_REGISTRY
from detectron2.modeling.meta_arch.dense_detector import DenseDetector

from ..checkpoint import Checkpoint, class_names_in, keeps_its_head
from ..config import FOR_OUR_TRAINER
from ..errors import UserError, some_of
from .draft import Draft, Request, Resolved
from .input_size import fit_input_size, fit_mosaics
from .requirements import check_for_prediction, check_for_training
from .schedule import fit_schedule, scale_to_processes
from .start import DEFAULT_EPOCHS, Purpose, starting_point
from .summary import Summary

__all__ = ["Machine", "Purpose", "model_classes", "resolve"]

IMAGES_IN_1X = 90_000 * 16
USUAL_DETECTION_LIMIT = 100
WORKERS_PER_GPU = 4


@dataclass(frozen=True)
class Machine:
    """What `resolve` cannot know by itself."""

    processes: int = 1
    seed: int = 0  # a random one, for SEED -1
    detectron2s_loader: bool = False  # which lacks our sampler


def resolve(
    request: Request,
    checkpoint: Checkpoint | None,
    data: Summary | None,
    purpose: Purpose,
    machine: Machine = Machine(),
) -> Resolved:
    """A frozen config, and the reason for each value that it chose. It reads and writes nothing."""
    draft = starting_point(request, checkpoint, purpose)
    if checkpoint and purpose is not Purpose.RESUME:
        local = "://" not in checkpoint.source
        draft.settle("MODEL.WEIGHTS", str(checkpoint.file) if local else checkpoint.source)
    if data:
        draft.settle("DATASETS.TEST", data.test)
    if purpose is Purpose.USE:
        check_for_prediction(draft.cfg)
    else:
        assert data
        draft.settle("DATASETS.TRAIN", data.train)
        _use_our_trainer(draft, machine)
        _refuse_idle_resnet_keys(draft, request)
        check_for_training(draft.cfg)
    data = data or Summary()
    _set_classes(draft, model_classes(draft, checkpoint, data.class_names, purpose))
    _raise_detection_limit(draft, data)
    _vote_only_where_possible(draft)
    fit_input_size(draft, request, data, follow_objects=purpose is Purpose.TRAIN)
    if purpose is Purpose.TRAIN:
        if request.own_data:
            _shorten_cocos_schedule(draft)
            _keep_the_folder_small(draft)
            _keep_a_gpu_fed(draft)
        scale_to_processes(draft, machine.processes)
    if purpose is not Purpose.USE:
        fit_mosaics(draft, data)
        gentle = purpose is Purpose.TRAIN and _knows_the_task(draft, checkpoint)
        fit_schedule(draft, data, machine.processes, fine_tuning=gentle)
        if draft["SEED"] < 0:
            kept = checkpoint.config.SEED if checkpoint and purpose is Purpose.RESUME else -1
            draft.settle("SEED", machine.seed if kept < 0 else kept, "A random seed" * (kept < 0))
    return draft.finish()


def model_classes(
    draft: Draft, checkpoint: Checkpoint | None, in_data: tuple[str, ...], purpose: Purpose
) -> list[str]:
    """The user's, else a trained model's own, else the data's, else numbers."""
    key = "MODEL.FSAF.CLASS_NAMES"
    if key in draft.own and draft[key]:
        return list(draft[key])
    trained = class_names_in(checkpoint.content, in_data) if checkpoint else []
    if purpose is Purpose.USE and (trained or draft[key]):
        return trained or list(draft[key])
    if purpose is Purpose.RESUME and set(in_data) == set(trained):
        return trained
    return list(in_data) or [str(n) for n in range(draft["MODEL.RETINANET.NUM_CLASSES"])]


def _set_classes(draft: Draft, names: list[str]) -> None:
    for section in ("RETINANET", "ROI_HEADS"):  # People set the second from habit.
        if (key := f"MODEL.{section}.NUM_CLASSES") in draft.own and draft[key] != len(names):
            raise UserError(
                f"{key} is {draft[key]}, but there are {len(names)} classes "
                f"({some_of(names)}). Leave the key out, or set it to {len(names)}."
            )
    reason = f"For the classes {some_of(names)}"
    draft.choose("MODEL.RETINANET.NUM_CLASSES", len(names), reason)
    if not issubclass(META_ARCH_REGISTRY.get(draft["MODEL.META_ARCHITECTURE"]), DenseDetector):
        draft.choose("MODEL.ROI_HEADS.NUM_CLASSES", len(names), reason)
    draft.settle("MODEL.FSAF.CLASS_NAMES", names)


def _use_our_trainer(draft: Draft, machine: Machine) -> None:
    """A recipe keeps these apart, since Detectron2's own trainer would fail on them."""
    for name, (key, unstated) in FOR_OUR_TRAINER.items():
        value = draft[f"FSAF_TRAINER.{name}"]
        if value != unstated and not (name == "SAMPLER_TRAIN" and machine.detectron2s_loader):
            draft.choose(key, value, "The recipe's training settings")
        draft.settle(f"FSAF_TRAINER.{name}", unstated)
    if machine.detectron2s_loader:
        draft.choose("DATALOADER.SAMPLER_TRAIN", "TrainingSampler", "For Detectron2's loader")


def _raise_detection_limit(draft: Draft, data: Summary) -> None:
    """Let the model find, and the evaluator count, all the objects of the most crowded image."""
    key = "TEST.DETECTIONS_PER_IMAGE"
    if USUAL_DETECTION_LIMIT <= draft[key] < data.most_objects and key not in draft.own:
        reason = f"An image holds {data.most_objects} objects"
        draft.choose(key, 100 * math.ceil(1.5 * data.most_objects / 100), reason)
        candidates = "MODEL.RETINANET.TOPK_CANDIDATES_TEST"
        draft.choose(candidates, max(draft[candidates], 10 * draft[key]), reason)


def _vote_only_where_possible(draft: Draft) -> None:
    if draft["MODEL.FSAF.ANCHOR_BASED"] or not draft["MODEL.FSAF.BOX_BINS"]:
        draft.choose("MODEL.FSAF.BOX_VOTING", False, "Since not every box has binned offsets")


def _shorten_cocos_schedule(draft: Draft) -> None:
    reference = draft["SOLVER.REFERENCE"]
    is_1x = (reference.MAX_ITER * reference.IMS_PER_BATCH) == IMAGES_IN_1X
    if is_1x and not draft["SOLVER.EPOCHS"] and "SOLVER.MAX_ITER" not in draft.own:
        draft.choose("SOLVER.EPOCHS", DEFAULT_EPOCHS, "")


def _keep_the_folder_small(draft: Draft) -> None:
    if "SOLVER.CHECKPOINT_PERIOD" not in draft.own:  # Whoever sets that wants the checkpoints.
        draft.choose("SOLVER.KEEP_CHECKPOINTS", -1, "To keep only the best and the last weights")


def _keep_a_gpu_fed(draft: Draft) -> None:
    if draft["MODEL.DEVICE"] != "cpu" and not draft["DATALOADER.NUM_WORKERS"]:
        draft.choose("DATALOADER.NUM_WORKERS", WORKERS_PER_GPU, "To load images while a GPU trains")


def _refuse_idle_resnet_keys(draft: Draft, request: Request) -> None:
    typed = [key for key in request.settings if key.startswith("MODEL.RESNETS.")]
    if typed and draft["MODEL.BACKBONE.NAME"] == "build_timm_backbone":
        raise UserError(
            f"{typed[0]} has no effect on timm's {draft['MODEL.TIMM.NAME']}. For a ResNet, set "
            "MODEL.WEIGHTS to one, or give --config fsaf_plus_R_18_small."
        )


def _knows_the_task(draft: Draft, checkpoint: Checkpoint | None) -> bool:
    """Whether the starting weights already detect most of the classes."""
    if not (checkpoint and checkpoint.is_ours and keeps_its_head(checkpoint, draft.cfg)):
        return False
    names = draft["MODEL.FSAF.CLASS_NAMES"]
    return 2 * len({*names} & {*checkpoint.content["class_names"]}) > len(names)
