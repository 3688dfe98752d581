# `--size accurate`: the plus recipe on DINOv2-S, a self-supervised Vision Transformer.
_BASE_: fsaf_plus_R_18_small.yaml
MODEL:
  WEIGHTS: hf://timm/vit_small_patch14_dinov2.lvd142m
  BACKBONE:
    NAME: build_timm_backbone
    FREEZE_AT: 3 # the first six of its twelve blocks
  FSAF:
    LAYER_NORM: True
    BOX_VOTING: True
  TIMM:
    NAME: vit_small_patch14_dinov2
  FPN:
    OUT_CHANNELS: 128
  RETINANET:
    NUM_CONVS: 3
INPUT:
  STRETCH: 0.2
  MOSAIC: 0.4
  MIXUP: 0.33 # of the rest
SOLVER:
  BACKBONE_LR_FACTOR: 0.008
  LAYER_LR_DECAY: 0.8
  IMS_PER_BATCH: 6
  REFERENCE: {IMS_PER_BATCH: 6}
