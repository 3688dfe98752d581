import json
import logging
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from detectron2.structures import Boxes, Instances
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

import fsaf
from fsaf.checkpoint.stored import write_checkpoint
from fsaf.files import write_text
from fsaf.inference import export, quantization
from fsaf.inference.loading import load_model
from fsaf.outputs import owning
from helpers import ROOT, assert_same_detections, command, lively, load, tiny_config, tiny_model

SETTINGS = {
    "MODEL.FSAF.CLASS_NAMES": ["disc", "block", "wedge", "猫"],
    "MODEL.RETINANET.IN_FEATURES": ["p3", "p4"],  # which is quicker to trace
    "INPUT.FORMAT": "RGB",
    "INPUT.MIN_SIZE_TEST": 0,
}
LIMITED = {"TEST.DETECTIONS_PER_IMAGE": 100}


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """Both branches, with weights that give many detections."""
    folder = tmp_path_factory.mktemp("export")
    write_checkpoint(folder / "m.pth", lively(tiny_model(SETTINGS)), tiny_config(SETTINGS))
    level = logging.getLogger("onnxscript").level
    assert fsaf.export(folder / "m.pth", folder / "m.onnx") == folder / "m.onnx"
    assert logging.getLogger("onnxscript").level == level
    return folder


@pytest.fixture
def traced_at_once(exported, monkeypatch):
    monkeypatch.setattr(export, "to_onnx", lambda *_: (onnx.load(exported / "m.onnx"), 0))


def noise(*shape, brightest=255):
    return np.random.default_rng(0).integers(brightest + 1, size=(*shape, 3), dtype=np.uint8)


def as_instances(boxes, scores, classes):
    boxes, scores, classes = (torch.tensor(x) for x in (boxes, scores, classes))
    return Instances((0, 0), pred_boxes=Boxes(boxes), scores=scores, pred_classes=classes)[
        scores > 0
    ]


def assert_same_in_openvino(file, images):
    openvino = pytest.importorskip("openvino")
    compiled = openvino.compile_model(file, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    expected = onnxruntime.InferenceSession(file).run(None, {"images": images})
    for rows in zip(*compiled(images).to_tuple(), *expected, strict=True):
        assert_same_detections(as_instances(*rows[:3]), as_instances(*rows[3:]), 0.02)


@pytest.mark.parametrize("shape", [(1, 1, 1), (1, 20, 30), (3, 129, 95), (2, 500, 700)])
@pytest.mark.parametrize("brightest", [0, 255])
def test_the_file_matches_pytorch_at_any_size_also_on_blank_images(exported, shape, brightest):
    images = noise(*shape, brightest=brightest)
    outputs = onnxruntime.InferenceSession(exported / "m.onnx").run(None, {"images": images})
    assert [x.shape for x in outputs] == [(shape[0], 100, 4), (shape[0], 100), (shape[0], 100)]
    expected = fsaf.Predictor(exported / "m.pth", 0.05, LIMITED)(list(images))
    for ours, *fields in zip(expected, *outputs, strict=True):
        found = as_instances(*fields)
        assert len(found) == len(ours)
        assert float(found.scores[:1].sum()) == pytest.approx(
            float(ours.scores[:1].sum()), abs=1e-4
        )
        # On a large blank image thousands of cells tie, and NMS may keep any of them.
        if len(ours) and (brightest or shape[1] < 500):
            assert_same_detections(found, ours, 0.02)


def test_openvino_gives_the_same_detections(exported):
    assert_same_in_openvino(exported / "m.onnx", noise(2, 129, 95))


def test_it_is_one_valid_file_of_ir_version_8_with_the_class_names_and_no_paths(exported):
    assert sorted(file.name for file in exported.glob("[!.]*")) == ["m.onnx", "m.pth"]
    onnx.checker.check_model(graph := onnx.load(exported / "m.onnx"))
    metadata = {entry.key: entry.value for entry in graph.metadata_props}
    assert (graph.ir_version, json.loads(metadata["class_names"])[-1]) == (8, "猫")
    for path in (ROOT, exported):
        assert str(path).encode() not in (exported / "m.onnx").read_bytes()


def test_the_commands_own_check_fails_on_a_model_that_differs(exported):
    with pytest.raises(fsaf.UserError, match="agree on only"):
        export.check(
            (exported / "m.onnx").read_bytes(), load_model(exported / "m.pth", {}).model, False
        )


@given(st.lists(st.integers(2, 40), min_size=4, max_size=4))
def test_the_portable_resizing_and_gelu_are_pytorchs(sides):
    grid = torch.rand(1, 2, *sides[:2], generator=torch.Generator().manual_seed(0))
    expected = functional.interpolate(
        functional.gelu(grid), sides[2:], mode="bicubic", antialias=True
    )
    with export._PortableSteps():
        found = functional.interpolate(
            functional.gelu(grid), sides[2:], mode="bicubic", antialias=True
        )
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("options", [{}, {"image_size": 96}, {"tile": 100}])
def test_a_predictor_takes_the_file_for_the_checkpoint(exported, options):
    ours, theirs = (
        fsaf.Predictor(exported / x, 0.05, LIMITED, **options) for x in ("m.onnx", "m.pth")
    )
    assert (ours.class_names, ours.display_threshold) == (theirs.class_names, 0.4)
    assert_same_detections(ours(image := noise(100, 150)), theirs(image), 0.02)


def test_eval_takes_the_file(exported, scenes, tmp_path):
    names = {"MODEL.FSAF.CLASS_NAMES": ["disc", "block", "wedge", "rod"]}
    scores = []
    for name in ("m.onnx", "m.pth"):
        fsaf.evaluate(exported / name, scenes, output=tmp_path / name, settings=names)
        scores.append(
            [x["score"] for x in load(tmp_path / name / "inference/coco_instances_results.json")]
        )
    assert len(scores[0]) > 100 and scores[0] == pytest.approx(scores[1], abs=1e-4)


def test_what_the_file_cannot_do_is_said(exported, scenes, tmp_path, caplog):
    file = exported / "m.onnx"
    with pytest.raises(fsaf.UserError, match="NMS_THRESH_TEST is a fixed part"):
        fsaf.Predictor(file, settings={"MODEL.RETINANET.NMS_THRESH_TEST": 0.9})
    fsaf.Predictor(file, 0.01, {"TEST.DETECTIONS_PER_IMAGE": 101})([noise(300, 300)] * 2)
    assert [caplog.text.count(x) for x in ("no score below 0.05", "export's 100 rows")] == [1, 1]
    with pytest.raises(SystemExit, match="is an ONNX export, which only"):
        command("train", scenes, "--output", tmp_path / "run", "MODEL.WEIGHTS", file)
    with pytest.raises(fsaf.UserError, match="is an export already"):
        fsaf.export(file, tmp_path / "again.onnx")


def test_other_onnx_files_are_refused_for_what_they_are(exported, tmp_path):
    (tmp_path / "cut.onnx").write_bytes((exported / "m.onnx").read_bytes()[:5000])
    with pytest.raises(fsaf.UserError, match="not an ONNX file, or is damaged"):
        fsaf.Predictor(tmp_path / "cut.onnx")
    (graph := onnx.load(exported / "m.onnx")).ClearField("metadata_props")
    onnx.save(graph, tmp_path / "bare.onnx")
    with pytest.raises(fsaf.UserError, match="lacks the metadata"):
        fsaf.Predictor(tmp_path / "bare.onnx")


def test_a_missing_library_comes_with_the_command_to_install_it(exported, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    for words in (
        ["export", exported / "m.pth", tmp_path / "m.onnx"],
        ["predict", exported / "m.onnx", __file__],
    ):
        with pytest.raises(SystemExit, match="pip install onnx onnxruntime onnxscript"):
            command(*words)


@pytest.mark.parametrize("owner", ["the user", "convert", "export"])
def test_it_replaces_only_its_own_file(exported, tmp_path, traced_at_once, capsys, owner):
    file = tmp_path / "m.onnx"
    with owning(tmp_path / "elsewhere" if owner == "the user" else tmp_path, owner):
        write_text(file, "earlier")
    if owner == "export":
        command("export", exported / "m.pth", file)
        assert f"Replacing {file}" in capsys.readouterr().out and onnx.load(file).ir_version == 8
        return
    with pytest.raises(SystemExit, match="Refusing to overwrite"):
        command("export", exported / "m.pth", file)
    assert file.read_text() == "earlier" and "Tracing" not in capsys.readouterr().out


def test_an_int8_file_that_loses_too_much_is_not_written(
    exported, scenes, tmp_path, traced_at_once, monkeypatch
):
    monkeypatch.setattr(quantization, "quantize", lambda graph, _: graph)
    monkeypatch.setattr("fsaf.api.export.headline", lambda _, aps=[47.9, 50]: aps.pop())
    names = {"MODEL.FSAF.CLASS_NAMES": ["disc", "block", "wedge", "rod"]}
    with pytest.raises(fsaf.UserError, match=r"loses 2\.1 AP"):
        fsaf.export(exported / "m.pth", tmp_path / "new/m.onnx", scenes, names)
    assert not (tmp_path / "new").exists()


def test_only_plain_pointwise_convolutions_become_matrix_products():
    model = onnx.parser.parse_model("""<ir_version: 8, opset_import: ["": 18]>
        net (float[1, 2, 4, 4] x) => (float[1, 2, 4, 4] y)
        <float[2, 2, 1, 1] w = {1, 2, -3, 5}, float[2] b = {1, -1}, float[4] g = {1, 2, 3, 4}> {
            [plain] a = Conv <strides = [1, 1], group = 1> (x, w, b)
            [strided] s = Conv <strides = [2, 2]> (a, w)
            [padded] p = Conv <pads = [1, 1, 1, 1]> (s, w)
            y = LayerNormalization (p, g)
        }""")
    changed, x = quantization._with_linear_layers(model), noise(1, 2, 4, 4)[..., 0].astype("f")
    assert [n.name for n in changed.graph.node if n.op_type == "Conv"] == ["strided", "padded"]
    ours, theirs = (onnxruntime.InferenceSession(m.SerializeToString()) for m in (changed, model))
    assert ours.run(None, {"x": x})[0] == pytest.approx(theirs.run(None, {"x": x})[0], abs=1e-5)


def test_depthwise_convolutions_and_those_that_cut_patches_stay_in_float():
    model = onnx.parser.parse_model("""<ir_version: 8, opset_import: ["": 18]>
        net (float[1, 1, 9, 9] x) => (float[1, 1, 2, 2] y)
        <float[1, 1, 2, 2] w = {1, 2, -3, 5}, float[1, 1, 1, 1] p = {2}> {
            [overlapping] a = Conv (x, w)
            [patches] b = Conv <strides = [2, 2]> (a, w)
            [pointwise] c = Conv <strides = [1, 1]> (b, p)
            [shortcut] d = Conv <strides = [2, 2]> (c, p)
            [depthwise] y = Conv <group = 2> (d, p)
        }""")
    assert quantization._kept_in_float(model.graph) == ["patches", "depthwise"]


@pytest.mark.slow
def test_int8_calibrates_on_training_images_and_scores_the_held_out_ones(scenes, tmp_path, capsys):
    data, file = scenes / "train.json", tmp_path / "m.onnx"
    quick = {"SOLVER.MAX_ITER": 80, "SOLVER.WARMUP_ITERS": 10}
    run = fsaf.train(data, config="fsaf_demo", output=tmp_path / "run", settings=quick)
    held_out, handlers = (
        (run / "holdout/held_out.txt").read_text().split(),
        [*logging.root.handlers],
    )
    command("export", run, file, "--int8", data)
    said = capsys.readouterr().out
    assert f"On {len(held_out)} validation images" in said and logging.root.handlers == handlers
    for name, model in (("float32", run), ("int8", file)):
        exact = {"MODEL.FSAF.PRECISION": "float32"}
        ap = fsaf.evaluate(model, data, output=tmp_path / name, settings=exact)["bbox"]["AP"]
        assert float(re.search(rf"{name} +AP +(\S+) +\S+ ms", said)[1]) == pytest.approx(
            ap, abs=0.06
        )
    onnx.checker.check_model(graph := onnx.load(file))
    weights = [x for x in graph.graph.initializer if len(x.dims) == 4 and x.dims[0] > 4]
    assert ({x.data_type for x in weights}, graph.ir_version) == ({onnx.TensorProto.INT8}, 8)


@pytest.mark.slow
def test_a_transformer_with_box_voting_exports_in_both_precisions(tmp_path):
    vit = {"MODEL.BACKBONE.NAME": "build_timm_backbone", "MODEL.TIMM.NAME": "test_vit"}
    voting = {"MODEL.FSAF.BOX_BINS": 8, "MODEL.FSAF.BOX_VOTING": True}
    voting["MODEL.RETINANET.SCORE_THRESH_TEST"] = 0.005  # Untrained boxes are vague, and score low.
    settings = SETTINGS | vit | voting | {"MODEL.FSAF.ANCHOR_BASED": False}
    write_checkpoint(tmp_path / "m.pth", lively(tiny_model(settings)), tiny_config(settings))
    file, images = fsaf.export(tmp_path / "m.pth", tmp_path / "m.onnx"), noise(1, 100, 220)
    assert_same_in_openvino(file, images)
    small = quantization.quantize(onnx.load(file), images)
    matrices = [x for x in small.graph.initializer if len(x.dims) == 2 and min(x.dims) > 16]
    assert {x.data_type for x in matrices} == {onnx.TensorProto.INT8}
    sessions = map(onnxruntime.InferenceSession, (file, small.SerializeToString()))
    exact, rough = (session.run(["scores"], {"images": images})[0] for session in sessions)
    assert rough == pytest.approx(exact, abs=0.03)


@pytest.mark.slow
def test_the_program_in_the_docs(run, scenes, tmp_path):
    page = Path(ROOT, "docs/export.md").read_text()
    program = re.search(r"```python\n(import [^\n]*onnxruntime.*?)```", page, re.DOTALL)[1]
    assert len([line for line in program.splitlines() if line]) <= 10
    command("export", run, tmp_path / "model.onnx")
    image = shutil.copy(scenes / "val/0002.png", tmp_path / "image.jpg")
    printed = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, text=True)
    predictor = fsaf.Predictor(run, settings={"MODEL.FSAF.PRECISION": "float32"})
    expected, rows = predictor(image), [line.split() for line in printed.splitlines()]
    assert (
        [row[0] for row in rows] == [predictor.class_names[k] for k in expected.pred_classes] != []
    )
    found = np.array([row[2:] for row in rows], float)
    assert found == pytest.approx(expected.pred_boxes.tensor.numpy(), abs=0.1)
