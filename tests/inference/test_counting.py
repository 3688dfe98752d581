import runpy

import cv2
import numpy as np
import pytest

from helpers import ROOT
from videos import write_video


def test_the_example_counts_two_discs_one_way_and_one_the_other(run, tmp_path, monkeypatch, capsys):
    pytest.importorskip("trackers")
    frames = [np.full((128, 128, 3), 40, np.uint8) for _ in range(31)]
    for step, frame in enumerate(frames):
        for x, y in ((19 + 3 * step, 22), (109 - 3 * step, 64), (19 + 3 * step, 106)):
            cv2.circle(frame, (x, y), 13, (60, 220, 240), -1)
    write_video(tmp_path / "a.mp4", frames)
    monkeypatch.setattr("sys.argv", ["", str(run), str(tmp_path / "a.mp4")])
    runpy.run_path(str(ROOT / "examples/count_crossings.py"))
    assert capsys.readouterr().out.endswith("2 to the right, 1 to the left\n")
