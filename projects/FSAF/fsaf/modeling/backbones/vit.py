"""A small pyramid on a plain Vision Transformer, all of whose features have one stride."""

from typing import Any

import torch
from detectron2.layers import Conv2d
from detectron2.modeling import Backbone
from torch import Tensor, nn
from torch.nn.functional import interpolate, pixel_shuffle

from ..norms import group_norm

PATCH_STRIDE = 16
STAGES = 4  # The blocks count as this many equal stages, as a ResNet's do.
MOST_UNFUSED_TOKENS = 4096
DETAIL_CHANNELS = (16, 32, 64)  # at strides 2, 4 and 8


class ViTPyramid(Backbone):
    """P3 to P7 from the outputs of the ViT's four stages, and from a few convolutions.

    The image is resized so that a patch is a cell of P4. A patch says what is there but is too
    coarse to say exactly where, so P3 adds the edges that the convolutions find in the pixels.

    Args:
        vit: one of timm's, made with `dynamic_img_size`.
        channels: of each level.
        freeze_at: 1 freezes the embeddings, and each further one a quarter of the blocks.
    """

    def __init__(self, vit: Any, channels: int, freeze_at: int = 0) -> None:
        super().__init__()
        vit.prune_intermediate_layers()  # which removes the classifier
        for block in vit.blocks:
            block.attn.register_forward_pre_hook(_choose_attention_kernel)
        self.bottom_up = vit
        self.patch_size = vit.patch_embed.patch_size[0]
        depth = len(vit.blocks)
        self.stage_ends = sorted({-(-depth * n // STAGES) - 1 for n in range(1, STAGES + 1)})
        width = vit.embed_dim * len(self.stage_ends)
        self.to_p4 = _conv(width, channels, 1)
        self.to_p3 = _conv(width, 4 * channels, 1)
        first, second, third = DETAIL_CHANNELS
        self.detail = nn.Sequential(
            _conv(3, first, 3, stride=2, relu=True),
            _conv(first, second, 3, stride=2, relu=True),
            _conv(second, third, 3, stride=2, relu=True),
            _conv(third, channels, 3),
        )
        self.outputs = nn.ModuleList(_conv(channels, channels, 3) for _ in range(2))
        self.coarser = nn.ModuleList(_conv(channels, channels, 3, stride=2) for _ in range(3))

        self._out_features = [f"p{n}" for n in range(3, 8)]
        self._out_feature_strides = {f"p{n}": 2**n for n in range(3, 8)}
        self._out_feature_channels = dict.fromkeys(self._out_features, channels)
        if freeze_at:
            trained_blocks = depth - depth * (freeze_at - 1) // STAGES
            for parameter, below_top in self.pretrained_depths().items():
                parameter.requires_grad_(below_top < trained_blocks)

    @property
    def size_divisibility(self) -> int:
        return 32

    def pretrained_depths(self) -> dict[nn.Parameter, int]:
        vit = self.bottom_up
        depths = dict.fromkeys(vit.parameters(), len(vit.blocks))  # the embeddings
        for below_top, block in enumerate(reversed(vit.blocks)):
            depths |= dict.fromkeys(block.parameters(), below_top)
        return depths | dict.fromkeys(vit.norm.parameters(), 0)

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        tokens = self._tokens(images)
        p3 = pixel_shuffle(self.to_p3(tokens), 2) + self.detail(images)
        levels = [self.outputs[0](p3.relu()), self.outputs[1](self.to_p4(tokens).relu())]
        for conv in self.coarser:
            levels.append(conv(levels[-1]))
        return dict(zip(self._out_features, levels, strict=True))

    def _tokens(self, images: Tensor) -> Tensor:
        """(N, stages × the ViT's width, H / 16, W / 16), channels-last."""
        grid = [side // PATCH_STRIDE for side in images.shape[-2:]]
        if self.patch_size != PATCH_STRIDE:
            images = interpolate(images, [n * self.patch_size for n in grid], mode="bilinear")
        stages = self.bottom_up.forward_intermediates(
            images, self.stage_ends, norm=True, output_fmt="NLC", intermediates_only=True
        )
        return torch.cat(stages, -1).unflatten(1, grid).permute(0, 3, 1, 2)


def _choose_attention_kernel(attention: Any, inputs: tuple[Tensor, ...]) -> None:
    """On a CPU, plain matrix products take under half the time of PyTorch's fused attention.

    Their memory grows with the square of the tokens, so a large image keeps the fused form.
    """
    tokens = inputs[0]
    attention.fused_attn = (
        torch.compiler.is_compiling() or not tokens.is_cpu or tokens.shape[1] > MOST_UNFUSED_TOKENS
    )


def _conv(inputs: int, outputs: int, size: int, stride: int = 1, relu: bool = False) -> Conv2d:
    norm, activation = group_norm(outputs), nn.ReLU(inplace=True) if relu else None
    return Conv2d(
        inputs, outputs, size, stride, size // 2, bias=False, norm=norm, activation=activation
    )
