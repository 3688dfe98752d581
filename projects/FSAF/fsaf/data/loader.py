"""Data loaders. A training batch depends on the seed and the step alone, so a run can resume."""

import itertools
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.data import (
    DatasetFromList,
    MapDataset,
    MetadataCatalog,
)
from detectron2.data.build import filter_images_with_only_crowd_annotations
from detectron2.data.samplers import (
    GroupedBatchSampler,
    InferenceSampler,
    RepeatFactorTrainingSampler,
    TrainingSampler,
)
from detectron2.utils import comm
from torch.utils.data import DataLoader, Dataset

from ..errors import UserError
from .batching import equal_batches
from .catalog import Record, records_of, registered_name
from .mapper import Mapper
from .workers import Loader, ready_to_send

SAMPLERS = ("TrainingSampler", "RepeatFactorTrainingSampler", "ObjectSampler")
BACKGROUND_WORTH = 0.3  # in objects of an average class
Draw = tuple[int, tuple[int, ...]]  # an image's index, and the seed of its augmentation


class TrainingBatches:
    """This process's endless batches, from step `start` on."""

    def __init__(self, cfg: CfgNode, records: list[Record]) -> None:
        self.seed = cfg.SEED if cfg.SEED >= 0 else int(comm.shared_random_seed())
        self.start = 0
        self._size = cfg.SOLVER.IMS_PER_BATCH // comm.get_world_size()
        grouped = cfg.DATALOADER.ASPECT_RATIO_GROUPING
        self._groups = [grouped and r.get("width", 0) > r.get("height", 0) for r in records]
        self._repeats = None
        if cfg.DATALOADER.SAMPLER_TRAIN == "RepeatFactorTrainingSampler":
            self._repeats = RepeatFactorTrainingSampler.repeat_factors_from_category_frequency(
                records, cfg.DATALOADER.REPEAT_THRESHOLD
            )
        elif cfg.DATALOADER.SAMPLER_TRAIN == "ObjectSampler":
            self._repeats = repeats_by_objects(records)

    def __iter__(self) -> Iterator[list[Draw]]:
        if self._repeats is None:
            order = TrainingSampler(len(self._groups), seed=self.seed)
        else:
            order = RepeatFactorTrainingSampler(self._repeats, seed=self.seed)
        batches = enumerate(GroupedBatchSampler(order, self._groups, self._size))
        for step, batch in itertools.islice(batches, self.start, None):
            yield [(index, (self.seed, step, comm.get_rank(), n)) for n, index in enumerate(batch)]


def repeats_by_objects(records: list[Record]) -> torch.Tensor:
    """How often an epoch shows each image: the more objects it has and the rarer, the oftener."""
    classes = [
        [a["category_id"] for a in record.get("annotations", []) if not a.get("iscrowd")]
        for record in records
    ]
    counts = Counter(itertools.chain.from_iterable(classes))
    worth = {k: (counts.total() / len(counts) / count) ** 0.5 for k, count in counts.items()}
    repeats = torch.tensor(
        [BACKGROUND_WORTH + sum(worth[k] for k in own) for own in classes]
    ).sqrt()
    return repeats / repeats.mean()


class _Augmented(Dataset[Record]):
    def __init__(self, records: list[Record], mapper: Mapper) -> None:
        self._records = DatasetFromList(records, copy=False)  # one buffer, which workers share
        self._mapper = mapper

    def __getitem__(self, draw: Draw) -> Record:
        index, seed = draw
        np.random.seed(seed)  # Detectron2's augmentations draw from NumPy's global generator.
        return ready_to_send(self._mapper(self._records[index]))


def training_records(cfg: CfgNode) -> list[Record]:
    records = [r for entry in cfg.DATASETS.TRAIN for r in _records(cfg, entry, "train")]
    if not any(not a.get("iscrowd") for r in records for a in r.get("annotations", [])):
        raise UserError(
            f"DATASETS.TRAIN, {list(cfg.DATASETS.TRAIN)}, holds no boxes to learn from."
        )
    if cfg.DATALOADER.FILTER_EMPTY_ANNOTATIONS:
        return filter_images_with_only_crowd_annotations(records)
    return records


def test_records(cfg: CfgNode, entry: str) -> list[Record]:
    return _records(cfg, entry, "val")


def build_train_loader(cfg: CfgNode) -> DataLoader[Record]:
    records = training_records(cfg)
    images = _Augmented(records, Mapper(cfg, training=True))
    return Loader(cfg, images, TrainingBatches(cfg, records))


def build_test_loader(cfg: CfgNode, entry: str) -> DataLoader[Record]:
    """This process's share of the images, in batches of one padded size."""
    records, mapper = test_records(cfg, entry), Mapper(cfg, training=False)
    share = list(InferenceSampler(len(records)))
    # Where a record states no size, one too large to share a batch stands in.
    sizes = [mapper.test_size(records[index]) or (2**16, 2**16) for index in share]
    batches = [[share[n] for n in batch] for batch in equal_batches(sizes, 32, cfg.MODEL.DEVICE)]
    return Loader(cfg, MapDataset(DatasetFromList(records, copy=False), mapper), batches)


def _records(cfg: CfgNode, entry: str, split: str) -> list[Record]:
    name = registered_name(entry, split, cfg.MODEL.FSAF.CLASS_NAMES)
    try:
        return records_of(name)
    except FileNotFoundError as error:
        images = MetadataCatalog.get(name).get("image_root")
        raise UserError(
            f"The dataset {name} needs {Path(error.filename).absolute()}"
            + (f", and its images in {Path(images).absolute()}" if images else "")
            + ". Put them there, or point $DETECTRON2_DATASETS at the folder that holds coco/, or "
            "set DATASETS.TRAIN and DATASETS.TEST to the paths of your own annotation files."
        ) from error
