"""Reads what `resolve` needs, each thing once, and hands it on. It writes nothing."""

import secrets
from dataclasses import dataclass, field, replace
from pathlib import Path

from detectron2.config import CfgNode
from detectron2.data import DatasetCatalog

from ..checkpoint import Checkpoint, open_checkpoint, resumable_checkpoint
from ..config import setting
from ..console import logger
from ..data import Dataset
from ..data.catalog import as_records
from ..data.holdout import HOLDOUT, History, HoldOut, hold_out, unseen
from ..data.records import Split
from ..data.sources import Data, Reader, Source
from ..errors import counted
from .draft import Draft, Request, Resolved
from .input_size import fit_input_size
from .requirements import check_device
from .resolve import Machine, Purpose, model_classes, resolve
from .start import starting_point
from .summary import MOST_IMAGES_MEASURED, Summary, summarize


@dataclass
class Plan:
    """All that a job needs, in a form that can be sent to its other processes."""

    request: Request
    checkpoint: Checkpoint | None
    data: Data
    summary: Summary
    purpose: Purpose
    machine: Machine
    history: History = field(default_factory=History)  # of a model that has trained on `data`
    held_out: HoldOut | None = None  # for the run to write
    resolved: Resolved = field(init=False)

    def __post_init__(self) -> None:
        inputs = (self.request, self.checkpoint, self.summary, self.purpose, self.machine)
        self.resolved = resolve(*inputs)
        check_device(self.cfg)

    @property
    def cfg(self) -> CfgNode:
        return self.resolved.cfg


def prepare_training(
    request: Request,
    checkpoint: Checkpoint | None,
    purpose: Purpose,
    processes: int = 1,
    dataset: Dataset | None = None,
) -> Plan:
    """Read the weights and the data, and resolve.

    Args:
        checkpoint: the one to resume, or to start from. None reads MODEL.WEIGHTS, if that is set.
        dataset: in place of the config's DATASETS. Part of it is held out if it has no val split.
    """
    reader = Reader(*[dataset] if dataset else [])
    if not checkpoint:
        draft = starting_point(request, None, purpose)
        if not dataset:  # A dataset that is absent is named before any weights are downloaded.
            reader.class_names([*draft["DATASETS.TRAIN"], *draft["DATASETS.TEST"]])
        checkpoint = open_checkpoint(draft["MODEL.WEIGHTS"]) if draft["MODEL.WEIGHTS"] else None
    draft = starting_point(request, checkpoint, purpose)
    train, test = tuple(draft["DATASETS.TRAIN"]), tuple(draft["DATASETS.TEST"])
    held_out = None
    if dataset:
        train, validates = _entries_for(dataset, request, draft, purpose)
        if validates and {"train", "val"} <= dataset.splits.keys():
            test = (str(dataset.path),)
        elif validates:
            test, held_out = (), _hold_out(dataset, checkpoint)
        if held_out:
            folder = Path(draft["OUTPUT_DIR"]).absolute() / HOLDOUT
            reader.add(_part_of(dataset, folder, train=held_out.train, val=held_out.val))
            train = tuple(str(folder) if x == str(dataset.path) else x for x in train)
            test = (str(folder),)
    data, summary = _read(reader, draft, train, test, checkpoint, purpose)
    history = held_out.history if held_out else None
    for entry in (entry for entry in train if entry not in DatasetCatalog):
        own, name = reader.dataset(entry, "train")
        split = own.usable(name)
        history = (history or history_of(checkpoint, split)).after_training_on(split)
    history = history or history_of(checkpoint, Split())
    for entry in (entry for entry in test if entry not in DatasetCatalog):
        own, name = reader.dataset(entry, "val")
        _warn_if_seen(entry, own.usable(name), history)
    machine = Machine(processes, secrets.randbelow(2**31))
    return Plan(request, checkpoint, data, summary, purpose, machine, history, held_out)


def _entries_for(
    dataset: Dataset, request: Request, draft: Draft, purpose: Purpose
) -> tuple[tuple[str, ...], bool]:
    """DATASETS.TRAIN, with the dataset under its own path; and whether the dataset validates."""
    train, path = draft["DATASETS.TRAIN"], str(dataset.path)
    if purpose is Purpose.RESUME:
        # The data may have moved, but a run that validated elsewhere, or not at all, keeps to that.
        earlier = draft.base.DATASETS
        validates = bool(earlier.TEST) and {*earlier.TEST} <= {*earlier.TRAIN}
        if "DATASETS.TRAIN" not in request.settings:
            train = [path if x in earlier.TEST or len(train) == 1 else x for x in earlier.TRAIN]
    else:
        validates = "DATASETS.TEST" not in draft.own or "DATASETS.TRAIN" in request.in_config()
        train = train if "DATASETS.TRAIN" in request.settings else [path]

    def is_the_dataset(entry: str) -> bool:
        named = Path(entry.removesuffix("#train")).expanduser()
        return entry not in DatasetCatalog and named.exists() and named.samefile(path)

    validates = validates and "DATASETS.TEST" not in request.settings
    return tuple(path if is_the_dataset(entry) else entry for entry in train), validates


def prepare_program(cfg: CfgNode, processes: int) -> Plan:
    """For a program's own config. A folder that holds a run can only be resumed."""
    request = Request(cfg)
    last = resumable_checkpoint(Path(cfg.OUTPUT_DIR))
    if not (last and last.is_ours):
        return prepare_training(request, None, Purpose.TRAIN, processes)
    place = {key: setting(cfg, key) for key in ("OUTPUT_DIR", "MODEL.DEVICE", "MODEL.WEIGHTS")}
    return prepare_training(Request(cfg, place), last, Purpose.RESUME, processes)


def prepare_evaluation(
    request: Request, checkpoint: Checkpoint, dataset: Dataset | None = None, split: str = ""
) -> Plan:
    """On a split of `dataset`, or else on DATASETS.TEST."""
    draft = starting_point(request, checkpoint, Purpose.USE)
    test, reader = tuple(draft["DATASETS.TEST"]), Reader(*[dataset] if dataset else [])
    if dataset and "DATASETS.TEST" not in request.settings:
        name = split or ("val" if "val" in dataset.splits else "test")
        test = (f"{dataset.path}#{name}" if len(dataset.splits) > 1 else str(dataset.path),)
    for entry in (entry for entry in test if entry not in DatasetCatalog):
        own, name = reader.dataset(entry, "val")
        if "train" not in (name, split):  # Whoever names that split knows what it is.
            reader.add(_without_trained_images(own, own.split_name(name), checkpoint))
    data, summary = _read(reader, draft, (), test, checkpoint, Purpose.USE)
    return Plan(request, checkpoint, data, summary, Purpose.USE, Machine())


def planned_input(request: Request, dataset: Dataset) -> CfgNode:
    """The INPUT keys as training would fit them to a dataset, which may hold errors."""
    draft = starting_point(request, None, Purpose.TRAIN)
    readable = (x for x in dataset.splits.get("train", Split()).images if x.digest)
    if images := [x for x in readable if any(not a.crowd for a in x.annotations)]:
        sample = Split(images[:: len(images) // MOST_IMAGES_MEASURED + 1])
        names = sorted({a.label for image in sample.images for a in image.annotations})
        data = Data({"": Source("", as_records(sample, names), {})}, {})
        fit_input_size(draft, request, summarize(data, names, True), follow_objects=True)
    return draft["INPUT"]


def _read(
    reader: Reader,
    draft: Draft,
    train: tuple[str, ...],
    test: tuple[str, ...],
    checkpoint: Checkpoint | None,
    purpose: Purpose,
) -> tuple[Data, Summary]:
    in_data = reader.class_names([*train, *test])
    names = model_classes(draft, checkpoint, tuple(in_data), purpose)
    data = Data(
        {entry: reader.source(entry, "train", names) for entry in train},
        {entry: reader.source(entry, "val", names) for entry in test},
    )
    return data, summarize(data, in_data, draft["DATALOADER.FILTER_EMPTY_ANNOTATIONS"])


def history_of(checkpoint: Checkpoint | None, split: Split) -> History:
    if not checkpoint or not checkpoint.is_ours:
        return History()
    if checkpoint.content["format_version"] == 1:  # which kept it beside the checkpoint
        return History.of_run_folder(checkpoint.file.parent, split)
    return History.from_plain(checkpoint.content.get("history"))


def _hold_out(dataset: Dataset, checkpoint: Checkpoint | None) -> HoldOut | None:
    split = dataset.usable("train")
    parts = hold_out(split, history_of(checkpoint, split))
    if not parts:
        logger.info(
            "There is no validation split, nor an unseen image to spare: no AP is measured."
        )
        return None
    held_out = counted(len(parts.val.images), "image")
    logger.info(f"There is no validation split. Holding out {held_out}.")
    if parts.with_twins:
        logger.warning(
            f"Nearly all the images show one scene, so {parts.with_twins} of those still have a "
            "near copy in training, which flatters the AP. Add images of other scenes."
        )
    return parts


def _warn_if_seen(entry: str, split: Split, history: History) -> None:
    if seen := len(split.images) - len(unseen(split, history).images):
        logger.warning(
            f"{seen} of the {len(split.images)} validation images of {entry} are, or nearly copy, "
            "images that the model learns from, which flatters the AP. `fsaf check` lists copies."
        )


def _without_trained_images(dataset: Dataset, name: str, checkpoint: Checkpoint) -> Dataset:
    """A stated split is scored whole, as others score it. Unsplit data repeats the hold-out."""
    whole = dataset.usable(name)
    history = history_of(checkpoint, whole)
    rest = unseen(whole, history)
    if len(rest.images) == len(whole.images):
        return dataset
    trained = len(whole.images) - len(rest.images)
    if not (rest.images and history.held_out and len(dataset.splits) == 1):
        _warn_if_seen(str(dataset.path), whole, history)
        return dataset
    logger.info(f"The model trained on {trained} of these images, so only the rest are scored.")
    return _part_of(dataset, dataset.path, **{name: rest})


def _part_of(dataset: Dataset, path: Path, **splits: Split) -> Dataset:
    files = tuple(tuple(image.file for image in split.images) for split in splits.values())
    return replace(dataset, path=path, splits=splits, version=f"{dataset.version} {hash(files)}")
