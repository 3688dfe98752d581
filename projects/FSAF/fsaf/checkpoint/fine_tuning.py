"""Which of a detector's weights carry over to a model with other classes or other towers."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from detectron2.data import MetadataCatalog
from torch import Tensor

from ..console import logger
from ..errors import some_of

CLASS_OUTPUTS = ("head.cls_score", "fsaf_head.cls_logits")
HEAD = ("head.", "fsaf_head.", "bottom_up_path.")
TOWERS = ("head.cls_subnet.", "head.bbox_subnet.")


def coco_class_names() -> list[str]:
    return list(MetadataCatalog.get("coco_2017_val").thing_classes)


def class_names_in(content: Mapping[str, Any], wanted: Sequence[str]) -> list[str]:
    """A checkpoint's classes. A nameless one of 80 is COCO's, if that covers the `wanted`."""
    if "class_names" in content:
        return list(content["class_names"])
    is_coco = _class_count(content.get("model", {})) == 80 and set(wanted) <= set(
        coco_class_names()
    )
    return coco_class_names() if is_coco else []


def carry_over(
    content: Mapping[str, Any], fresh: dict[str, Tensor], names: list[str]
) -> dict[str, Any]:
    """The weights to load into a model whose own are `fresh`, and whose classes are `names`."""
    weights = dict(content["model"])
    theirs, ours = ({key for key in x if key.startswith(TOWERS)} for x in (weights, fresh))
    if theirs and theirs != ours:  # Layers are numbered, so a norm between them shifts them all.
        return {key: x for key, x in weights.items() if not key.startswith(HEAD)}

    earlier = class_names_in(content, names if _class_count(weights) == len(names) else [])
    if not earlier or earlier == names:
        return weights
    kept = [name for name in names if name in earlier]
    rows, earlier_rows = ([x.index(name) for name in kept] for x in (names, earlier))
    for key in (f"{layer}.{kind}" for layer in CLASS_OUTPUTS for kind in ("weight", "bias")):
        if key in weights and key in fresh:
            old = torch.as_tensor(weights.pop(key)).unflatten(0, (-1, len(earlier)))
            new = fresh[key].cpu().clone().unflatten(0, (-1, len(names)))  # (A, K, ...)
            if kept and old[:, 0].shape == new[:, 0].shape:
                new[:, rows] = old[:, earlier_rows].to(new.dtype)
                weights[key] = new.flatten(0, 1)
    if kept and (added := [name for name in names if name not in kept]):
        logger.info(f"The outputs for {some_of(kept)} carry over. New: {some_of(added)}.")
    return weights


def _class_count(weights: dict[str, Any]) -> int | None:
    if "fsaf_head.cls_logits.bias" in weights:
        return len(weights["fsaf_head.cls_logits.bias"])
    if {"head.cls_score.bias", "head.bbox_pred.bias"} <= weights.keys():
        anchors = len(weights["head.bbox_pred.bias"]) // 4
        return len(weights["head.cls_score.bias"]) // anchors
    return None
