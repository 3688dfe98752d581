"""Data loaders. A training batch depends on the seed and the step alone, so a run can resume."""

import itertools
import secrets
from collections import Counter
from collections.abc import Iterator

import torch
from detectron2.config import CfgNode
from detectron2.data import (
    DatasetFromList,
    MapDataset,
)
from detectron2.data.samplers import (
    GroupedBatchSampler,
    InferenceSampler,
    RepeatFactorTrainingSampler,
    TrainingSampler,
)
from detectron2.utils import comm
from torch.utils.data import DataLoader, Dataset

from ..runtime import own_numpy_generator
from .batching import PIXELS_PER_BATCH, equal_batches
from .catalog import Record
from .mapper import Mapper
from .sources import images_to_learn_from, source_of
from .workers import Loader

SAMPLERS = ("TrainingSampler", "RepeatFactorTrainingSampler", "ObjectSampler")
BACKGROUND_WORTH = 0.3  # in objects of an average class
Draw = tuple[int, tuple[int, ...]]  # an image's index, and the seed of its augmentation


class TrainingBatches:
    """This process's endless batches, from step `start` on."""

    def __init__(self, cfg: CfgNode, records: list[Record]) -> None:
        self.seed = cfg.SEED if cfg.SEED >= 0 else comm.all_gather(secrets.randbelow(2**31))[0]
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
        with own_numpy_generator(seed):  # Detectron2's augmentations draw from the global one.
            return self._mapper(self._records[index])


def training_records(cfg: CfgNode) -> list[Record]:
    records = [r for entry in cfg.DATASETS.TRAIN for r in source_of(cfg, entry, "train").records]
    return images_to_learn_from(records, cfg.DATALOADER.FILTER_EMPTY_ANNOTATIONS)


def test_records(cfg: CfgNode, entry: str) -> list[Record]:
    return source_of(cfg, entry, "val").records


def build_train_loader(cfg: CfgNode) -> DataLoader[Record]:
    records = training_records(cfg)
    images = _Augmented(records, Mapper(cfg, training=True))
    return Loader(cfg, images, TrainingBatches(cfg, records), _batch_bytes(cfg))


def _batch_bytes(cfg: CfgNode) -> int:
    side = cfg.INPUT.WINDOW or cfg.INPUT.MAX_SIZE_TRAIN
    return 3 * side**2 * cfg.SOLVER.IMS_PER_BATCH // comm.get_world_size()


def build_test_loader(cfg: CfgNode, entry: str) -> DataLoader[Record]:
    """This process's share of the images, in batches of one padded size."""
    records, mapper = test_records(cfg, entry), Mapper(cfg, training=False)
    share = list(InferenceSampler(len(records)))
    # Where a record states no size, one too large to share a batch stands in.
    sizes = [mapper.test_size(records[index]) or (2**16, 2**16) for index in share]
    batches = [[share[n] for n in batch] for batch in equal_batches(sizes, 32, cfg.MODEL.DEVICE)]
    return Loader(
        cfg,
        MapDataset(DatasetFromList(records, copy=False), mapper),
        batches,
        3 * PIXELS_PER_BATCH["cuda"],
    )
