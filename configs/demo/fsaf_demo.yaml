# `fsaf demo`: a tiny network that learns the generated scenes from scratch.
_BASE_: ../fsaf_plus_R_50_FPN_1x.yaml
MODEL:
  WEIGHTS: ""
  BACKBONE:
    NAME: build_tiny_resnet_fpn_backbone
    FREEZE_AT: 0
  RESNETS:
    NORM: BN
    STEM_OUT_CHANNELS: 24
    RES2_OUT_CHANNELS: 24
  FPN:
    OUT_CHANNELS: 48
  RETINANET:
    NUM_CONVS: 2
    IN_FEATURES: [p3, p4, p5]
DATALOADER:
  NUM_WORKERS: 0
INPUT:
  MIN_SIZE_TRAIN: [128]
  MIN_SIZE_TEST: 128
SOLVER:
  OPTIMIZER: muon
  BASE_LR: 0.004
  WEIGHT_DECAY: 0.05
  LR_SCHEDULER_NAME: WarmupCosineLR
  WARMUP_ITERS: 50
  IMS_PER_BATCH: 8
  EPOCHS: 0
  MAX_ITER: 1000
SEED: 0
