# `--size fast`: the plus recipe on the smallest ConvNeXt, with a narrow head and a smaller input.
_BASE_: fsaf_plus_R_18_small.yaml
MODEL:
  WEIGHTS: hf://timm/convnext_atto.d2_in1k
  BACKBONE:
    NAME: build_timm_backbone
    FREEZE_AT: 2
  FSAF:
    LAYER_NORM: True
    BOX_VOTING: True
  TIMM:
    NAME: convnext_atto
  FPN:
    OUT_CHANNELS: 64
INPUT:
  MIN_SIZE_TRAIN: [288, 336, 384, 440, 504]
  MAX_SIZE_TRAIN: 736
  MIN_SIZE_TEST: 384
  MAX_SIZE_TEST: 576
  SMALL_OBJECT_SIZE: 13
  STRETCH: 0.2
  MOSAIC: 0.4
  MIXUP: 0.33 # of the rest
SOLVER:
  BACKBONE_LR_FACTOR: 0.04
  IMS_PER_BATCH: 14
  REFERENCE: {IMS_PER_BATCH: 14}
TEST:
  AUG:
    MIN_SIZES: [320, 384, 448, 512]
    MAX_SIZE: 736
