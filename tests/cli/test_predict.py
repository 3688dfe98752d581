import shutil
import weakref

import cv2
import numpy as np
import pytest
from PIL import Image

from fsaf import Predictor
from helpers import command as fsaf
from helpers import load


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_predict_writes_detections_and_drawn_images(run, scenes, tmp_path):
    fsaf(
        "predict",
        run,
        scenes / "train/0001.png",
        "--threshold",
        0.1,
        scenes / "val",
        "--output",
        "out",
    )
    entries = load(tmp_path / "out/predictions.json")
    assert [e["file"] for e in entries] == [str(scenes / "train/0001.png")] + [
        str(scenes / f"val/000{n}.png") for n in range(1, 7)
    ]
    assert {(e["width"], e["height"]) for e in entries} == {(128, 128)}
    detections = [detection for e in entries for detection in e["detections"]]
    assert 0.1 <= min(detection["score"] for detection in detections) < 0.11
    assert {detection["label"] for detection in detections} <= {"disc", "block", "wedge", "rod"}
    drawn = [Image.open(file).tobytes() for file in (tmp_path / "out/drawn").iterdir()]
    assert len(set(drawn)) == 7  # Two of the images share a name.


def test_predict_finishes_the_rest_and_overwrites_no_input(run, scenes, tmp_path):
    (tmp_path / "drawn").mkdir()
    (tmp_path / "drawn/a.jpg").write_text("not an image")
    Image.open(scenes / "val/0001.png").save(tmp_path / "drawn/b.jpg")
    before = (tmp_path / "drawn/b.jpg").read_bytes()
    with pytest.raises(SystemExit, match=r"Could not read drawn/a\.jpg"):
        fsaf("predict", run, "drawn", "--output", ".")
    assert [entry["file"] for entry in load(tmp_path / "predictions.json")] == ["drawn/b.jpg"]
    assert (tmp_path / "drawn/b.jpg").read_bytes() == before


def test_predict_can_show_each_detections_level_and_branch(run, scenes, tmp_path):
    for option in ([], ["--show-levels"]):
        fsaf("predict", run, scenes / "val/0001.png", "--threshold", 0.05, *option)
    plain, shown = (
        load(tmp_path / f"runs/{n}/predictions.json")[0]["detections"]
        for n in ("predict", "predict-2")
    )
    assert {detection.pop("branch") for detection in shown} == {"anchor-free"}
    assert {"P2"} < {detection.pop("level") for detection in shown} <= {"P2", "P3", "P4", "P5"}
    assert shown == plain
    assert len({file.read_bytes() for file in tmp_path.glob("runs/*/drawn/*")}) == 2


def test_globs_the_runs_threshold_and_a_second_time_into_the_same_folder(run, scenes, tmp_path):
    shutil.copytree(scenes / "val", "in [1]/val")
    fsaf("predict", run, "**/000[12].png", "in [1]/val/0001.png", "--no-draw", "--output", "out")
    entries = load(tmp_path / "out/predictions.json")
    assert [e["file"] for e in entries] == ["in [1]/val/0001.png", "in [1]/val/0002.png"]
    assert [file.name for file in (tmp_path / "out").iterdir()] == ["predictions.json"]
    scores = Predictor(run)(scenes / "val/0001.png").scores
    shown = scores[scores > load(run / "results.json")["bbox"]["F1_threshold"]].tolist()
    assert [x["score"] for x in entries[0]["detections"]] == pytest.approx(shown, abs=1e-4)
    for _ in range(2):
        fsaf("predict", run, "in [1]", "--output", "in [1]")
        assert len(load(tmp_path / "in [1]/predictions.json")) == 6


def write_video(file, scenes, frames):
    writer = cv2.VideoWriter(str(file), cv2.VideoWriter.fourcc(*"MJPG"), 12, (128, 128))
    for n in range(frames):
        writer.write(cv2.imread(str(scenes / f"train/{n % 64 + 1:04d}.png")))
    writer.release()


def frames_of(file):
    capture = cv2.VideoCapture(str(file))
    return [read[1] for _ in range(999) if (read := capture.read())[0]], capture.get(
        cv2.CAP_PROP_FPS
    )


def test_a_video_gets_an_entry_per_frame_and_a_drawn_copy(run, scenes, tmp_path):
    write_video(tmp_path / "é 12:30.avi", scenes, 70)
    fsaf("predict", run, "é 12:30.avi", scenes / "val/0001.png", "--output", "out")
    *entries, image = load(tmp_path / "out/predictions.json")
    assert ([e["frame"] for e in entries], "frame" in image) == (list(range(70)), False)
    frames, predictor = frames_of(tmp_path / "é 12:30.avi")[0], Predictor(run, "display")
    for n in (0, 69):
        expected = predictor(frames[n]).scores.tolist()
        assert [x["score"] for x in entries[n]["detections"]] == pytest.approx(expected, abs=1e-4)
    drawn, rate = frames_of(tmp_path / "out/drawn/é 12:30.mp4")
    assert (len(drawn), rate, drawn[0].shape) == (70, 12, (128, 128, 3))
    distances = [np.abs(drawn[5].astype(int) - frame).mean() for frame in frames[:64]]
    assert np.argmin(distances) == 5


def test_damaged_videos_are_named_and_the_rest_are_finished(run, scenes, tmp_path, capfd):
    write_video(tmp_path / "whole.avi", scenes, 20)
    content = (tmp_path / "whole.avi").read_bytes()
    (tmp_path / "cut.avi").write_bytes(content[: len(content) // 2])
    (tmp_path / "text.mp4").write_text("not a video")
    with pytest.raises(SystemExit, match=r"Could not read cut\.avi, text\.mp4\.$"):
        fsaf("predict", run, ".", "--output", "out")
    files = [entry["file"] for entry in load(tmp_path / "out/predictions.json")]
    assert (files.count("whole.avi"), 0 < files.count("cut.avi") < 20) == (20, True)
    assert capfd.readouterr().err == ""


def test_few_images_are_held_at_once_and_ctrl_c_keeps_the_results(run, tmp_path, monkeypatch):
    for n in range(400):
        (tmp_path / f"{n:03d}.png").touch()
    images, held = [], []

    def read(file):
        if len(images) == 350:
            raise KeyboardInterrupt
        held.append(sum(image() is not None for image in images))
        images.append(weakref.ref(bgr := np.zeros((8, 8, 3), np.uint8)))
        return bgr

    monkeypatch.setattr("fsaf.inference.files.read_image", read)
    with pytest.raises(SystemExit, match="130"):
        fsaf("predict", run, ".", "--output", "out", "--set", "INPUT.MIN_SIZE_TEST", 32)
    assert max(held) < 100
    assert len(load(tmp_path / "out/predictions.json")) > 250
