"""The level that each of a sample of objects chooses, at each of a run's checkpoints."""

from pathlib import Path

import numpy as np

from fsaf.data import training_records
from fsaf.data.catalog import Record
from fsaf.data.mapper import Mapper
from fsaf.inference.loading import load_model

LEAST_OBJECTS = 500


def chosen_levels(folder: Path) -> np.ndarray:
    """(checkpoints, objects), on whole training images without augmentation."""
    if (file := folder / "chosen_levels.npy").exists():
        return np.load(file)
    looks, sample = [], list[Record]()
    for checkpoint in [*sorted(folder.glob("model_0*.pth")), folder / "model_final.pth"]:
        model, cfg, *_ = load_model(checkpoint, {})
        if not sample:
            records, mapper = training_records(cfg), Mapper(cfg, training=False)
            for index in np.random.default_rng(0).permutation(len(records)):
                sample.append(mapper.with_objects(records[index]))
                if sum(len(entry["instances"]) for entry in sample) >= LEAST_OBJECTS:
                    break
        found = (model.inspect_selection([entry]) for entry in sample)
        looks.append([n for objects, _, x in found for n in x.levels[objects.is_real()].tolist()])
    np.save(file, looks)
    return np.array(looks)
