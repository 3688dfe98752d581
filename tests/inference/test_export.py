import json
import re
import shutil
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from detectron2.structures import Boxes, Instances

import fsaf
from fsaf.checkpoint.stored import write_checkpoint
from fsaf.cli import main
from fsaf.inference import export
from helpers import ROOT, assert_same_detections, lively, tiny_config, tiny_model

SETTINGS = {
    "MODEL.FSAF.CLASS_NAMES": list("abc猫"),
    "INPUT.FORMAT": "BGR",
    "INPUT.MIN_SIZE_TEST": 0,
}


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """Both branches, with weights that give many detections."""
    folder = tmp_path_factory.mktemp("export")
    write_checkpoint(folder / "m.pth", lively(tiny_model(SETTINGS)), tiny_config(SETTINGS))
    main(["export", str(folder / "m.pth"), str(folder / "m.onnx")])
    return folder


@pytest.mark.parametrize("shape", [(1, 1, 1), (1, 20, 30), (3, 129, 95), (2, 500, 700)])
@pytest.mark.parametrize("brightest", [0, 255])
def test_p4_the_file_matches_pytorch_at_any_size_also_on_blank_images(exported, shape, brightest):
    images = np.random.default_rng(0).integers(brightest + 1, size=(*shape, 3), dtype=np.uint8)
    outputs = onnxruntime.InferenceSession(exported / "m.onnx").run(None, {"images": images})
    assert [x.shape for x in outputs] == [(shape[0], 100, 4), (shape[0], 100), (shape[0], 100)]
    expected = fsaf.Predictor(exported / "m.pth", 0.05, {"TEST.DETECTIONS_PER_IMAGE": 100})(
        list(images)
    )
    for ours, *fields in zip(expected, *outputs, strict=True):
        boxes, scores, classes = map(torch.from_numpy, fields)
        assert (scores > 0).sum() == len(ours)
        assert float(scores[0]) == pytest.approx(float(ours.scores[:1].sum()), abs=1e-4)
        # On a large blank image thousands of cells tie, and NMS may keep any of them.
        if len(ours) and (brightest or shape[1] < 500):
            found = Instances(
                shape[1:], pred_boxes=Boxes(boxes), scores=scores, pred_classes=classes
            )
            assert_same_detections(found[: len(ours)], ours, 0.02)


def test_it_is_one_valid_file_with_the_class_names_and_no_paths(exported):
    assert sorted(file.name for file in exported.iterdir()) == ["m.onnx", "m.pth"]
    onnx.checker.check_model(graph := onnx.load(exported / "m.onnx"))
    metadata = {entry.key: entry.value for entry in graph.metadata_props}
    assert json.loads(metadata["class_names"]) == ["a", "b", "c", "猫"]
    assert str(ROOT).encode() not in (exported / "m.onnx").read_bytes()


def test_the_commands_own_check_fails_on_a_model_that_differs(exported):
    model = fsaf.Predictor(exported / "m.pth").model
    with pytest.raises(fsaf.UserError, match="repeats only"):
        export._check((exported / "m.onnx").read_bytes(), model, "RGB")


@pytest.mark.slow
def test_the_program_in_the_docs(run, scenes, tmp_path):
    page = (ROOT / "docs/prediction.md").read_text()
    program = re.search(r"```python\n(import [^\n]*onnxruntime.*?)```", page, re.DOTALL)[1]
    assert len([line for line in program.splitlines() if line]) <= 10
    main(["export", str(run), str(tmp_path / "model.onnx")])
    image = shutil.copy(scenes / "val/0002.png", tmp_path / "image.jpg")
    printed = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, text=True)
    predictor = fsaf.Predictor(run, "display", {"MODEL.FSAF.PRECISION": "float32"})
    expected, rows = predictor(image), [line.split() for line in printed.splitlines()]
    assert (
        [row[0] for row in rows] == [predictor.class_names[k] for k in expected.pred_classes] != []
    )
    found = np.array([row[2:] for row in rows], float)
    assert found == pytest.approx(expected.pred_boxes.tensor.numpy(), abs=0.1)
