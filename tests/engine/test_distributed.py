import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from fsaf.cli import main
from helpers import ROOT, TINY, as_list, gradients, lively, random_batch, tiny_model


def test_two_processes_average_their_gradients_and_stay_in_step(on_scenes, scenes, tmp_path):
    settings = map(str, as_list(TINY | on_scenes | {"MODEL.RETINANET.SCORE_THRESH_TEST": 0.0}))
    program, arguments = Path(__file__).with_name("two_processes.py"), [tmp_path, *settings]
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join([str(ROOT / "tests"), *sys.path]),
        "OMP_NUM_THREADS": "1",
    }
    processes = [
        subprocess.Popen([sys.executable, program, rank, *arguments], env=environment)
        for rank in "01"
    ]
    try:
        assert [process.wait(timeout=180) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()

    own = []
    for rank in (0, 1):  # The first has no objects.
        model = lively(tiny_model())
        own.append(gradients(model, model(random_batch(rank, (4 * rank,) * 2))))
    (averaged, first), (_, second) = (torch.load(tmp_path / f"{rank}.pth") for rank in (0, 1))
    torch.testing.assert_close(
        averaged, {k: (own[0][k] + own[1][k]) / 2 for k in averaged}, rtol=1e-3, atol=1e-4
    )
    torch.testing.assert_close(first, second, rtol=0, atol=0)

    main(["eval", str(tmp_path / "run"), str(scenes), "--output", str(tmp_path / "alone")])
    together, alone = (
        json.loads((tmp_path / folder / "inference/coco_instances_results.json").read_text())
        for folder in ("run", "alone")
    )
    assert [x["score"] for x in together] == pytest.approx([x["score"] for x in alone], rel=1e-4)
    assert len(alone) == 600
