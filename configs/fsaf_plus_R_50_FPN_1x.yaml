# Our best recipe. It keeps online selection and departs from the paper in the rest.
_BASE_: Base-FSAF.yaml
MODEL:
  FPN:
    NORM: GN
  RETINANET:
    NORM: GN
  FSAF:
    ANCHOR_BASED: False
    BOTTOM_UP_PATH: True
    LOSS_WEIGHT: 1.0
    EFFECTIVE_SCALE: 0.4
    IGNORE_SCALE: 0.0
    CLS_LOSS: quality_focal
    BOX_LOSS: giou
    BOX_LOSS_WEIGHT: 2.0
    BOX_BINS: 16
    OFFSET_NORMALIZER: 1.0 # so that a bin is a stride wide
    BOX_BIAS: 2.5
DATALOADER:
  ASPECT_RATIO_GROUPING: False # windows are square
INPUT:
  MIN_SIZE_TRAIN: [600, 688, 800, 904, 1040] # 0.75 to 1.3 times the test's
  MAX_SIZE_TRAIN: 1728
  WINDOW: 768
  SMALL_OBJECT_SIZE: 20
SOLVER:
  OPTIMIZER: muon_head
  BASE_LR: 0.002
  BACKBONE_LR_FACTOR: 0.025
  WARMUP_ITERS: 200
  AVERAGE_WEIGHTS: True
  EPOCHS: -1 # follows the data, up to the 1x schedule's steps
  REFERENCE: {BASE_LR: 0.002, WARMUP_ITERS: 200}
  IMS_PER_PASS: 4
FSAF_TRAINER: # in place of the keys of these names, on which Detectron2's own trainer falls back
  SAMPLER_TRAIN: ObjectSampler
  LR_SCHEDULER_NAME: WarmupFlatLinearLR
  WEIGHT_DECAY: 0.05
