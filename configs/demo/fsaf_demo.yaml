# `fsaf demo`: a tiny network that learns the generated scenes from scratch.
_BASE_: ../Base-FSAF.yaml
MODEL:
  WEIGHTS: ""
  BACKBONE:
    NAME: build_tiny_resnet_fpn_backbone
    FREEZE_AT: 0
  RESNETS:
    NORM: BN
    STEM_OUT_CHANNELS: 24
    RES2_OUT_CHANNELS: 24
    OUT_FEATURES: [res2, res3, res4, res5]
  FPN:
    IN_FEATURES: [res2, res3, res4, res5]
    OUT_CHANNELS: 32
  FSAF: # the plus recipe's losses
    ANCHOR_BASED: False
    LOSS_WEIGHT: 1.0
    EFFECTIVE_SCALE: 0.4
    IGNORE_SCALE: 0.0
    CLS_LOSS: quality_focal
    BOX_LOSS: giou
    BOX_LOSS_WEIGHT: 2.0
    BOX_BIAS: 1.0
    OFFSET_NORMALIZER: 2.0
  RETINANET:
    NORM: GN
    NUM_CONVS: 2
    IN_FEATURES: [p2, p3, p4, p5] # P2, because the rods are thinner than a cell of P3
DATALOADER:
  NUM_WORKERS: 0
INPUT:
  MIN_SIZE_TRAIN: [128]
  MIN_SIZE_TEST: 128
SOLVER:
  OPTIMIZER: muon
  BASE_LR: 0.008
  WEIGHT_DECAY: 0.05
  LR_SCHEDULER_NAME: WarmupCosineLR
  WARMUP_ITERS: 50
  IMS_PER_BATCH: 6
  MAX_ITER: 1000
  REFERENCE: {IMS_PER_BATCH: 6, BASE_LR: 0.008, MAX_ITER: 1000, WARMUP_ITERS: 50}
  IMS_PER_PASS: 0
TEST:
  AUG:
    MIN_SIZES: [112, 128, 160]
SEED: 0
