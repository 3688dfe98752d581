"""Video files, streams and cameras through `fsaf predict`."""

import http.server
import re
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import av
import cv2
import numpy as np
import pytest

from fsaf import Predictor
from fsaf.modeling import FSAF
from helpers import command, load
from videos import frames_of, sound_of, write_video


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def images(scenes):
    return [cv2.imread(str(scenes / f"train/{n:04d}.png")) for n in range(1, 21)]


def predicted(run, *words):
    command("predict", run, *words, "--output", "out")
    return load(Path("out/predictions.json"))


def test_each_frame_gets_an_entry_and_a_file_gets_full_batches(run, images, monkeypatch):
    write_video(name := "é 12:30 %d.avi", images, codec="mjpeg")
    batches, forward = [], FSAF.forward
    monkeypatch.setattr(FSAF, "forward", lambda m, x: batches.append(len(x)) or forward(m, x))
    entries = predicted(run, name, "--threshold", 0.1)
    assert batches == [16, 4]
    assert [(x["frame"], x["time"]) for x in entries] == [(n, n / 10) for n in range(20)]
    expected = Predictor(run, 0.1)(frames_of(name)[1900]).scores.tolist()
    assert [x["score"] for x in entries[19]["detections"]] == pytest.approx(expected, abs=1e-4)
    drawn = frames_of("out/drawn/é 12:30 %d.mp4")[500].astype(int)
    assert np.argmin([abs(drawn - image).mean() for image in images]) == 5


@pytest.mark.parametrize(("name", "codec"), [("a.mkv", "mjpeg"), ("a.mp4", "h264")])
def test_the_drawing_is_h264_with_the_sources_times_colours_and_sound(run, name, codec):
    """The rate varies, and the sound runs on after the last frame."""
    times, size = [0, 40, 80, 500, 540, 1300], (33, 47) if codec == "mjpeg" else (34, 48)
    write_video(name, [np.full((*size, 3), (30, 200, 90), np.uint8)] * 6, times, 3, codec)
    assert len(predicted(run, name, "--threshold", 1)) == 6
    with av.open("out/drawn/a.mp4") as container:
        assert [x.codec_context.name for x in container.streams] == ["h264", "aac"]
        assert container.streams.video[0].codec_context.pix_fmt == "yuv420p"
    drawn = frames_of("out/drawn/a.mp4")
    assert (list(drawn), drawn[0].shape) == (times, (34, 48, 3))
    assert drawn[500].mean((0, 1)) == pytest.approx(frames_of(name)[500].mean((0, 1)), abs=4)
    assert sound_of("out/drawn/a.mp4") == pytest.approx(sound_of(name), rel=0.03)


def test_joined_recordings_play_one_after_the_other(run, images):
    write_video("a.ts", images[:15], sound=1.5)
    Path("a.ts").write_bytes(2 * Path("a.ts").read_bytes())
    times = [entry["time"] for entry in predicted(run, "a.ts")]
    assert np.diff(times) == pytest.approx([0.1] * 29)
    assert sound_of("out/drawn/a.mp4")[1] == pytest.approx(3.2, abs=0.3)


def test_a_phones_turned_video_is_predicted_upright(run):
    image = np.zeros((32, 64, 3), np.uint8)
    image[:16, :16] = 255
    write_video("a.mp4", [image] * 2, rotation=-90)
    entry = predicted(run, "a.mp4", "--threshold", 1)[0]
    upright = cv2.VideoCapture("a.mp4").read()[1]
    assert (entry["height"], entry["width"], 3) == upright.shape == (64, 32, 3)
    assert abs(frames_of("out/drawn/a.mp4")[0].astype(int) - upright).mean() < 3


@pytest.mark.parametrize("suffix", [".avi", ".mkv", ".mp4"])
def test_damaged_videos_are_named_and_the_rest_are_finished(run, images, capfd, suffix):
    options = {"movflags": "faststart"} if suffix == ".mp4" else {}
    write_video(whole := Path(f"whole{suffix}"), images, codec="mjpeg", container_options=options)
    content = whole.read_bytes()
    Path(f"cut{suffix}").write_bytes(content[: content.index(b"\xff\xd8", len(content) // 2)])
    whole.write_bytes(content + b"A phone appends notes of its own.")
    Path("text.mp4").write_text("not a video")
    with pytest.raises(SystemExit, match=rf"Could not read cut\{suffix}, text\.mp4\.$"):
        predicted(run, ".")
    files = [entry["file"] for entry in load(Path("out/predictions.json"))]
    assert (files.count(whole.name), 5 < files.count(f"cut{suffix}") < 15) == (20, True)
    assert capfd.readouterr().err == ""


@contextmanager
def serving(kind, parts, pause):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200 if parts else 404)
            self.send_header("Content-Type", kind)
            if len(parts) == 1:
                self.send_header("Content-Length", len(parts[0]))
            self.end_headers()
            with suppress(ConnectionError):
                for part in parts:
                    self.wfile.write(part)
                    time.sleep(pause)

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def webcam(images, pause):
    head = b"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n"
    jpegs = [cv2.imencode(".jpg", image)[1].tobytes() for image in images]
    parts = [head % len(jpeg) + jpeg + b"\r\n" for jpeg in jpegs]
    return serving("multipart/x-mixed-replace; boundary=frame", parts, pause)


@pytest.fixture
def slow_model(monkeypatch):
    forward = FSAF.forward
    monkeypatch.setattr(FSAF, "forward", lambda *both: time.sleep(0.15) or forward(*both))


def test_a_slow_model_drops_frames_and_says_how_many(run, images, slow_model, capsys):
    with webcam(images * 2, 0.02) as host:
        entries = predicted(run, f"http://me:secret@{host}/live?key=secret")
    numbers, said = [entry["frame"] for entry in entries], capsys.readouterr().out
    assert numbers == sorted(set(numbers)) and numbers[-1] == 39 and len(numbers) < 20
    assert f"Dropped {40 - len(numbers)} of 40 frames" in said and "secret" not in said
    assert {entry["file"] for entry in entries} == {f"http://{host}/live"}
    times = [1000 * entry["time"] for entry in entries]
    assert list(frames_of("out/drawn/stream.mp4")) == pytest.approx(times, abs=5)


def test_a_model_that_keeps_up_drops_nothing(run, images, monkeypatch, capsys):
    monkeypatch.setattr("fsaf.inference.live.LONGEST_WAIT", 5)  # The machine may be busy.
    write_video("a.ts", images[:12], sound=1.2)
    parts = re.findall(b".{1,1880}", Path("a.ts").read_bytes(), re.DOTALL)
    with serving("video/mp2t", parts, 0.005) as host:
        entries = predicted(run, f"http://{host}/live")
    assert [entry["frame"] for entry in entries] == list(range(12))
    assert "Watching" in (said := capsys.readouterr().out) and "Dropped" not in said
    assert sound_of("out/drawn/stream.mp4")[2] == pytest.approx(440, abs=2)


def test_a_file_behind_a_url_loses_no_frame(run, images, slow_model):
    write_video("a.mp4", images, container_options={"movflags": "faststart"})
    with serving("video/mp4", [Path("a.mp4").read_bytes()], 0) as host:
        assert len(predicted(run, f"http://{host}/a.mp4")) == 20


def test_a_stream_that_is_not_there_writes_nothing(run, capsys):
    with serving("text/plain", [], 0) as host, pytest.raises(SystemExit, match="Could not read"):
        predicted(run, f"http://{host}/live")
    assert "404" in capsys.readouterr().out and not Path("out").exists()


def test_a_number_is_a_camera_and_unplugging_it_keeps_the_results(run, images, monkeypatch):
    class Capture:
        def __init__(self, number):
            self.left = images[:3] if number == 2 else []
            self.isOpened, self.get, self.release = self.left.copy, lambda _: 30, self.left.clear

        def read(self):
            return (True, self.left.pop()) if self.left else (False, None)

    monkeypatch.setattr(cv2, "VideoCapture", Capture)
    monkeypatch.setattr("fsaf.inference.live.LONGEST_WAIT", 5)
    with pytest.raises(SystemExit, match="Could not read camera 1, camera 2"):
        predicted(run, 1, 2)
    assert [x["file"] for x in load(Path("out/predictions.json"))] == ["camera 2"] * 3
    assert len(frames_of("out/drawn/camera-2.mp4")) == 3


@pytest.mark.slow
def test_predicting_leaves_the_environment_and_the_libraries_log_levels_alone(run, images):
    write_video("a.mp4", images[:2])
    program = """if True:
        import os, sys, av, cv2, detectron2.engine
        state = lambda: (dict(os.environ), cv2.utils.logging.getLogLevel(), av.logging.get_level())
        before = state()
        from fsaf.api.predict import predict
        predict(sys.argv[1], ["a.mp4"], "out")
        assert state() == before"""
    subprocess.run([sys.executable, "-c", program, run], check=True)
