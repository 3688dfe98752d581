import os
import shutil
import signal
import subprocess
import sys
import weakref
from contextlib import nullcontext
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image

from fsaf import Predictor
from fsaf.files import write_text
from fsaf.inference.video_writer import VideoWriter
from fsaf.outputs import owning
from helpers import command as fsaf
from helpers import load
from videos import frames_of, write_video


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
    drawn = {file.name for file in (tmp_path / "out/drawn").iterdir()}
    assert drawn == {"0001-2.jpg", *(f"000{n}.jpg" for n in range(1, 7))}  # Two share a name.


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


def test_globs_the_runs_threshold_and_a_second_time_into_the_same_folder(run, scenes, tmp_path):
    shutil.copytree(scenes / "val", "in [1]/val")
    fsaf("predict", run, "**/000[12].png", "in [1]/val/0001.png", "--no-draw", "--output", "out")
    entries = load(tmp_path / "out/predictions.json")
    assert [e["file"] for e in entries] == ["in [1]/val/0001.png", "in [1]/val/0002.png"]
    assert [file.name for file in (tmp_path / "out").glob("[!.]*")] == ["predictions.json"]
    scores = Predictor(run, 0.05)(scenes / "val/0001.png").scores
    shown = scores[scores > load(run / "results.json")["bbox"]["F1_threshold"]].tolist()
    assert [x["score"] for x in entries[0]["detections"]] == pytest.approx(shown, abs=1e-4)
    for _ in range(2):
        fsaf("predict", run, "in [1]", "--output", "in [1]")
        assert len(load(tmp_path / "in [1]/predictions.json")) == 6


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

    monkeypatch.setattr("fsaf.inference.results.read_image", read)
    with pytest.raises(SystemExit, match="130"):
        fsaf("predict", run, ".", "--output", "out", "--set", "INPUT.MIN_SIZE_TEST", 32)
    assert max(held) < 100
    assert len(load(tmp_path / "out/predictions.json")) > 250


def contents():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


@pytest.mark.parametrize("owner", ["the user", "another command", "predict, then edited"])
@pytest.mark.parametrize(
    "taken", ["predictions.json", "drawn/a.jpg", "drawn/b.mp4", "labels/annotations.json"]
)
def test_a_file_in_the_way_is_refused_and_nothing_changes(run, scenes, owner, taken):
    shutil.copy(scenes / "val/0001.png", "a.png")
    write_video("b.mp4", [np.zeros((32, 32, 3), np.uint8)])
    words = "predict", run, "a.png", "b.mp4", "--format", "coco", "--output", "out"
    if owner == "predict, then edited":
        fsaf(*words)
    with owning(Path("out"), "eval") if owner == "another command" else nullcontext():
        write_text(Path("out", taken), "precious")
    before = contents()
    with pytest.raises(SystemExit, match=f"Refusing to overwrite out/{taken},"):
        fsaf(*words)
    assert contents() == before


@pytest.mark.parametrize("taken", ["out", "out/drawn", "out/labels", "out/labels/mine.txt"])
def test_a_file_where_a_folder_or_the_dataset_goes_is_refused(run, scenes, taken):
    write_text(Path(taken), "precious")
    before = contents()
    with pytest.raises(SystemExit, match=taken):
        fsaf("predict", run, scenes / "val", "--format", "voc", "--output", "out")
    assert contents() == before


@pytest.mark.parametrize("more", [["absent.jpg"], ["--classes", "cat"], ["--set", "NO", "1"]])
def test_a_refused_command_makes_no_folder(run, scenes, more):
    with pytest.raises(SystemExit, match="error: "):
        fsaf("predict", run, scenes / "val", *more, "--output", "out")
    assert contents() == {}


def test_its_own_files_are_replaced_with_a_word_and_are_never_sources(run, scenes, capsys):
    shutil.copytree(scenes / "val", "shots")
    fsaf("predict", run, "shots", "--format", "yolo", "--output", "shots/first")
    assert "Replacing" not in capsys.readouterr().out
    Path("shots/0006.png").unlink()
    for source, output in (("shots", "shots/first"), ("shots/**/*.*g", "second")):
        fsaf("predict", run, source, "--format", "csv", "--output", output)
        names = [f"000{n}.png" for n in range(1, 6)]
        entries = load(Path(output, "predictions.json"))
        assert [entry["file"] for entry in entries] == [f"shots/{name}" for name in names]
        assert sorted(os.listdir(f"{output}/labels")) == [*names, "annotations.csv"]  # noqa: PTH208
    assert capsys.readouterr().out.count("Replacing shots/first/predictions.json") == 1
    with pytest.raises(SystemExit, match="holds only what `fsaf predict` wrote"):
        fsaf("predict", run, "second/drawn")
    with pytest.raises(SystemExit, match="The labels would replace second/labels/0001"):
        fsaf("predict", run, "second/labels", "--format", "voc", "--output", "second")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_during_a_write_keeps_whole_files(run, monkeypatch, number):
    write_video("a.mp4", [np.full((32, 32, 3), n, np.uint8) for n in range(20)], sound=2)
    write = VideoWriter.write

    def signalled(writer, frame):
        if frame.number == 6:
            signal.raise_signal(number)
        write(writer, frame)

    monkeypatch.setattr(VideoWriter, "write", signalled)
    with pytest.raises(SystemExit, match=str(128 + number)):
        fsaf("predict", run, "a.mp4", "--format", "coco", "--output", "out")
    assert len(load(Path("out/predictions.json"))) == len(frames_of("out/drawn/a.mp4")) == 7
    assert len(load(Path("out/labels/annotations.json"))["images"]) == 7
    assert not list(Path("out").rglob("*.partial"))


def test_an_error_keeps_the_finished_results(run, scenes):
    cv2.imwrite("wide.png", np.zeros((128, 2_000_000 // 128, 3), np.uint8))
    cv2.imwrite("dot.png", np.zeros((4, 4, 3), np.uint8))
    with pytest.raises(SystemExit, match="larger --tile"):
        fsaf("predict", run, "dot.png", "wide.png", "--tile", 4, "--output", "out")
    assert [entry["file"] for entry in load(Path("out/predictions.json"))] == ["dot.png"]


def test_tiles_show_their_progress(run, monkeypatch, capsys):
    monkeypatch.setattr("fsaf.console.SECONDS_BETWEEN_LINES", -1)
    cv2.imwrite("a.png", np.zeros((128, 200, 3), np.uint8))
    fsaf("predict", run, "a.png", "--tile", 128)
    assert "Tiles 2/3" in capsys.readouterr().out


@pytest.mark.slow
def test_images_of_100_megapixels_are_drawn_one_at_a_time(run):
    cv2.imwrite("a.jpg", np.zeros((10_000, 10_000, 3), np.uint8))
    for name in "bc":
        shutil.copy("a.jpg", f"{name}.jpg")
    program = """if True:
        import re, sys, fsaf.api.predict
        size = lambda key: int(re.search(key + r":\\s*(\\d+)", open("/proc/self/status").read())[1])
        before = size("VmRSS")
        fsaf.api.predict.predict(sys.argv[1], ["."], "out", threshold=0.01)
        print((size("VmHWM") - before) // 1024)"""
    assert int(subprocess.check_output([sys.executable, "-c", program, run]).split()[-1]) < 1000
