"""Small models and inputs that many tests share."""

import json
from pathlib import Path

import pytest
import torch
from detectron2.modeling import build_model
from detectron2.structures import Boxes, Instances

import fsaf.modeling  # registers the META_ARCH
from fsaf.cli import main
from fsaf.config import load_config

ROOT = Path(__file__).parents[1]
SHARED_DATA = ROOT.parent / "shared/data"
needs_shared_data = pytest.mark.skipif(not SHARED_DATA.is_dir(), reason="no real data here")

TINY = {
    "MODEL.WEIGHTS": "",
    "MODEL.DEVICE": "cpu",
    "MODEL.FSAF.PRECISION": "float32",
    "MODEL.BACKBONE.NAME": "build_tiny_resnet_fpn_backbone",
    "MODEL.BACKBONE.FREEZE_AT": 0,
    "MODEL.RESNETS.STEM_OUT_CHANNELS": 8,
    "MODEL.RESNETS.RES2_OUT_CHANNELS": 8,
    "MODEL.FPN.OUT_CHANNELS": 16,
    "MODEL.FPN.NORM": "",
    "MODEL.RETINANET.NUM_CONVS": 1,
    "MODEL.RETINANET.NUM_CLASSES": 4,
    "DATALOADER.NUM_WORKERS": 0,
    "INPUT.MIN_SIZE_TRAIN": (128,),
    "INPUT.MIN_SIZE_TEST": 128,
    "SOLVER.IMS_PER_BATCH": 2,
    "SOLVER.MAX_ITER": 6,
    "SEED": 1,
}


def as_list(settings):
    return [item for pair in settings.items() for item in pair]


def tiny_config(settings=None, name="fsaf_R_50_FPN_1x"):
    return load_config(name, as_list(TINY | (settings or {})))


def tiny_model(settings=None, name="fsaf_R_50_FPN_1x", seed=0):
    torch.manual_seed(seed)
    return build_model(tiny_config(settings, name))


def train(settings, resume=False, hooks=(), kind=None):
    trainer = (kind or fsaf.Trainer)(tiny_config(settings))
    trainer.register_hooks(hooks)
    trainer.resume_or_load(resume)
    trainer.train()
    return trainer


def command(*words):
    main([str(word) for word in words])


def load(file):
    return json.loads(file.read_text())


def logged(folder):
    return [json.loads(line) for line in Path(folder, "metrics.json").read_text().splitlines()]


def lively(model, seed=0):
    """Weights whose outputs vary with the image, so that many scores pass the threshold."""
    generator = torch.Generator().manual_seed(seed)
    for name, tensor in sorted(model.state_dict().items()):
        noise = torch.randn(tensor.shape, generator=generator).to(tensor.device)
        if name.startswith(("head.", "fsaf_head.")) and tensor.dim() == 4:
            tensor.copy_(noise * (0.03 if "box" in name and "subnet" not in name else 0.08))
        elif name.endswith(("norm.running_mean", "norm.bias")):
            tensor.copy_(noise * 0.1)
        elif name.endswith(("norm.running_var", "norm.weight")):
            tensor.copy_((noise * 0.2).exp())
    return model


def entry(boxes, classes=None, size=(128, 128), seed=0):
    """One image of noise with these objects, as Detectron2's loaders give it."""
    generator = torch.Generator().manual_seed(seed)
    gt_boxes = Boxes(torch.tensor(boxes, dtype=torch.float32).view(-1, 4))
    gt_classes = torch.tensor([0] * len(boxes) if classes is None else classes, dtype=torch.int64)
    return {
        "image": torch.randint(256, (3, *size), dtype=torch.uint8, generator=generator),
        "instances": Instances(size, gt_boxes=gt_boxes, gt_classes=gt_classes),
    }


def random_entry(count, size, seed, num_classes=4):
    """Objects from 2 pixels to the whole image, of any shape."""
    generator = torch.Generator().manual_seed(seed)
    extent = torch.tensor(size[::-1])
    sides = 2 * (extent / 2) ** torch.rand(count, 2, generator=generator)
    corner = (extent - sides) * torch.rand(count, 2, generator=generator)
    classes = torch.randint(num_classes, (count,), generator=generator)
    return entry(torch.cat([corner, corner + sides], 1).tolist(), classes.tolist(), size, seed)


def random_batch(seed, counts=(5, 3), sizes=((120, 150), (140, 100))):
    return [
        random_entry(n, size, 10 * seed + i)
        for i, (n, size) in enumerate(zip(counts, sizes, strict=True))
    ]


def gradients(model, losses):
    named = {name: p for name, p in model.named_parameters() if p.requires_grad}
    return dict(zip(named, torch.autograd.grad(sum(losses.values()), named.values()), strict=True))


def assert_same_detections(ours, theirs, tolerance=1e-3):
    """Equal as sets, since scores that differ by rounding may swap places."""
    assert len(ours) == len(theirs) > 0
    rows = [
        torch.cat([x.pred_boxes.tensor, 100 * x.scores[:, None], x.pred_classes[:, None]], 1).cpu()
        for x in (ours, theirs)
    ]
    distance = (rows[0][:, None] - rows[1]).abs().amax(-1)
    assert max(distance.amin(0).max(), distance.amin(1).max()) < tolerance


def edit_json(source, target, change):
    content = json.loads(source.read_text())
    change(content)
    target.write_text(json.dumps(content))
    return target
