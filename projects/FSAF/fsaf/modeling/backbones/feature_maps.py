"""A network of timm's that has feature maps at several strides, in the place of a ResNet."""

from typing import Any

from detectron2.modeling import Backbone
from torch import Tensor


class FeatureMaps(Backbone):
    """Names the maps as Detectron2 names a ResNet's, "res3" at stride 8, so the same keys serve.

    Args:
        network: one of timm's, made with `features_only`.
        freeze_at: freezes all that leads to the maps of stride 2 ** `freeze_at` and finer.
    """

    def __init__(self, network: Any, freeze_at: int = 0) -> None:
        super().__init__()
        self.network = network
        info = network.feature_info
        # Of several maps at one stride, the last.
        self._indices = {f"res{s.bit_length() - 1}": n for n, s in enumerate(info.reduction())}
        self._out_features = list(self._indices)
        self._out_feature_strides = {k: info.reduction()[n] for k, n in self._indices.items()}
        self._out_feature_channels = {k: info.channels()[n] for k, n in self._indices.items()}
        self._channels_at_end = getattr(network, "output_fmt", "NCHW") == "NHWC"
        frozen = [x["module"] for x in info.get_dicts() if x["reduction"] <= 2**freeze_at]
        if frozen:
            self._freeze_through(frozen[-1])

    def _freeze_through(self, last: str) -> None:
        """timm registers modules in the order in which they run, and may write `.` as `_`."""
        modules = {name.replace(".", "_"): x for name, x in self.network.named_modules()}
        if (end := modules.get(last.replace(".", "_"))) is not None:
            for module in modules.values():
                if module is end:
                    module.requires_grad_(False)
                    return
                for parameter in module.parameters(recurse=False):
                    parameter.requires_grad_(False)

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        maps = self.network(images)
        if self._channels_at_end:
            maps = [x.permute(0, 3, 1, 2) for x in maps]
        return {name: maps[index] for name, index in self._indices.items()}
