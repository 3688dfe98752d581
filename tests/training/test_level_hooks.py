import json
from pathlib import Path

import pytest
import torch
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import fsaf
from fsaf.training.level_hooks import LevelTracker
from helpers import tiny_config

AT_TWICE_THE_SIZE = {
    "MODEL.FSAF.SELECTION": "heuristic",
    "INPUT.MIN_SIZE_TRAIN": (256,),
    "INPUT.MIN_SIZE_TEST": 256,
    "DATASETS.TEST": (),
}


def train(settings, kind=fsaf.Trainer):
    trainer = kind(tiny_config(settings))
    trainer.resume_or_load(resume=True)
    trainer.train()
    return trainer


def test_shares_reach_the_metrics_and_tensorboard(on_scenes):
    train(on_scenes | AT_TWICE_THE_SIZE | {"SOLVER.MAX_ITER": 25})
    folder = Path(on_scenes["OUTPUT_DIR"])
    rows = [json.loads(line) for line in (folder / "metrics.json").read_text().splitlines()]
    assert [row["iteration"] for row in rows] == [19, 24]
    for row in rows:
        assert row["selection/as_heuristic"] == 1
        assert row["selection/P3"] > row["selection/P4"] > row["selection/P7"] == 0
        assert sum(row[f"selection/P{n}"] for n in range(3, 8)) == pytest.approx(1)
    events = EventAccumulator(str(folder)).Reload().Scalars("selection/P3")
    assert [event.value for event in events] == pytest.approx([row["selection/P3"] for row in rows])


def test_the_same_objects_are_followed_across_a_resume_and_plotted(on_scenes, scenes):
    train(on_scenes | AT_TWICE_THE_SIZE)
    train(on_scenes | AT_TWICE_THE_SIZE | {"SOLVER.MAX_ITER": 12})
    folder = Path(on_scenes["OUTPUT_DIR"])
    tracked = json.loads((folder / "levels.json").read_text())
    assert tracked["pictures"] == ["0001.png", "0064.png"]
    annotations = json.loads((scenes / "train.json").read_text())["annotations"]
    sizes = [2 * a["area"] ** 0.5 for a in annotations if a["image_id"] in (1, 64)]
    assert tracked["sizes"] == pytest.approx(sizes, abs=0.06)
    assert [look["step"] for look in tracked["looks"]] == [0, 2, 4, 6, 8, 12]
    assert tracked["looks"][-1]["levels"] == [int(size >= 112) for size in sizes]
    plots = {file.stem: Image.open(file).size for file in (folder / "plots").iterdir()}
    names = ["losses", "level_shares", "level_changes", "level_by_size"]
    assert plots == dict.fromkeys(names, (880, 484))


def test_tracking_leaves_training_as_it_is(on_scenes, tmp_path):
    class Untracked(fsaf.Trainer):
        def build_hooks(self):
            return [hook for hook in super().build_hooks() if not isinstance(hook, LevelTracker)]

    settings = on_scenes | {"MODEL.RESNETS.NORM": "BN", "DATASETS.TEST": ()}
    runs = train(settings), train(settings | {"OUTPUT_DIR": str(tmp_path / "other")}, Untracked)
    torch.testing.assert_close(*(run.model.state_dict() for run in runs), rtol=0, atol=0)
