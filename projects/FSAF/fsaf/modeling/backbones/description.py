"""What the optimizer and the checkpoint loader may ask of a backbone, in place of matching names.

A backbone answers with methods of the same names. Without them, its pretrained part is its
`bottom_up`, as in Detectron2's FPN, and if it has none of those, nothing is pretrained.
"""

from torch import nn


def pretrained_parts(backbone: nn.Module) -> list[nn.Module]:
    """The modules that pretrained weights must fill whole."""
    if callable(own := getattr(backbone, "pretrained_parts", None)):
        return list(own())
    bottom_up = getattr(backbone, "bottom_up", None)
    return [bottom_up] if isinstance(bottom_up, nn.Module) else []


def pretrained_depths(backbone: nn.Module) -> dict[nn.Parameter, int]:
    """Each pretrained parameter, and how many layers below the top it lies.

    The depth is for layer-wise learning-rate decay. It is 0 throughout a ResNet, which has none.
    """
    if callable(own := getattr(backbone, "pretrained_depths", None)):
        return dict(own())
    return {parameter: 0 for part in pretrained_parts(backbone) for parameter in part.parameters()}
