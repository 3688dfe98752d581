# The plus recipe, slim enough to train on a laptop.
_BASE_: fsaf_plus_R_50_FPN_1x.yaml
MODEL:
  WEIGHTS: hf://timm/resnet18.tv_in1k
  BACKBONE:
    FREEZE_AT: 3
  RESNETS:
    DEPTH: 18
    RES2_OUT_CHANNELS: 64
  FPN:
    OUT_CHANNELS: 64
    NORM: GN
  RETINANET:
    NUM_CONVS: 2
    NMS_THRESH_TEST: 0.5
  FSAF:
    OFFSET_NORMALIZER: 2.0
DATALOADER:
  NUM_WORKERS: 0 # on a CPU they would only take cores from the step
INPUT:
  # Crops of 50% to 100% of each side, so that small pictures show objects at the test's scale.
  CROP:
    ENABLED: True
    TYPE: relative_range
    SIZE: [0.5, 0.5]
  MIN_SIZE_TRAIN: [256]
  MAX_SIZE_TRAIN: 320
  MIN_SIZE_TEST: 352
  MAX_SIZE_TEST: 512
  SMALL_OBJECT_SIZE: 14 # all four sizes shrink on data whose objects are larger
SOLVER:
  OPTIMIZER: muon_head
  BASE_LR: 0.004
  BACKBONE_LR_FACTOR: 0.02
  WEIGHT_DECAY: 0.05
  LR_SCHEDULER_NAME: WarmupCosineLR
  WARMUP_ITERS: 60
  IMS_PER_BATCH: 4
  REFERENCE: {IMS_PER_BATCH: 4, BASE_LR: 0.004, WARMUP_ITERS: 60}
  IMS_PER_PASS: 0
  EPOCHS: 18
  CHECKPOINT_PERIOD: 1000
TEST:
  AUG:
    MIN_SIZES: [288, 352, 416, 480]
    MAX_SIZE: 704
