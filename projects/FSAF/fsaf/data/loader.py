"""Data loaders. A training batch depends on the config and the step alone, so a run can resume."""

import itertools
import secrets
from collections import Counter
from collections.abc import Iterator

import numpy as np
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
from .mixing import images_in_input, mix, mixed_steps
from .sources import images_to_learn_from, source_of
from .workers import Loader

SAMPLERS = ("TrainingSampler", "RepeatFactorTrainingSampler", "ObjectSampler")
BACKGROUND_WORTH = 0.3  # in objects of an average class
Draw = tuple[list[int], tuple[int, ...]]  # one input's images, and the seed of its augmentation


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
        self._keys, self._mixed_steps = cfg.INPUT, mixed_steps(cfg, len(records))
        repeats = torch.ones(len(records)) if self._repeats is None else self._repeats
        self._summed_repeats = repeats.double().cumsum(0).numpy()

    def __iter__(self) -> Iterator[list[Draw]]:
        if self._repeats is None:
            order = TrainingSampler(len(self._groups), seed=self.seed)
        else:
            order = RepeatFactorTrainingSampler(self._repeats, seed=self.seed)
        batches = enumerate(GroupedBatchSampler(order, self._groups, self._size))
        for step, batch in itertools.islice(batches, self.start, None):
            place = self.seed, step, comm.get_rank()
            chance = np.random.default_rng(place)
            yield [([x, *self._partners(step, chance)], (*place, n)) for n, x in enumerate(batch)]

    def _partners(self, step: int, chance: np.random.Generator) -> list[int]:
        """The images to mix one with, each as likely as it is in the sampler."""
        count = images_in_input(self._keys, chance) - 1 if step in self._mixed_steps else 0
        points = chance.random(count) * self._summed_repeats[-1]
        return self._summed_repeats.searchsorted(points).tolist()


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
    def __init__(self, cfg: CfgNode, records: list[Record]) -> None:
        self._records = DatasetFromList(records, copy=False)  # one buffer, which workers share
        self._mapper, self._side = Mapper(cfg, training=True), cfg.INPUT.WINDOW

    def __getitem__(self, draw: Draw) -> Record:
        indices, seed = draw
        with own_numpy_generator(seed):  # Detectron2's augmentations draw from the global one.
            return mix([self._records[index] for index in indices], self._mapper, self._side)


def training_records(cfg: CfgNode) -> list[Record]:
    records = [r for entry in cfg.DATASETS.TRAIN for r in source_of(cfg, entry, "train").records]
    return images_to_learn_from(records, cfg.DATALOADER.FILTER_EMPTY_ANNOTATIONS)


def test_records(cfg: CfgNode, entry: str) -> list[Record]:
    return source_of(cfg, entry, "val").records


def build_train_loader(cfg: CfgNode) -> DataLoader[Record]:
    records = training_records(cfg)
    return Loader(cfg, _Augmented(cfg, records), TrainingBatches(cfg, records), _batch_bytes(cfg))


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
