# RetinaNet on a ResNet-50 FPN with the paper's 1x schedule. Other configs hold their differences.
VERSION: 2
MODEL:
  META_ARCHITECTURE: FSAF
  WEIGHTS: hf://timm/resnet50.tv_in1k
  # torchvision's conventions, which those weights need: with RGB input and STRIDE_IN_1X1 below.
  PIXEL_MEAN: [123.675, 116.28, 103.53]
  PIXEL_STD: [58.395, 57.12, 57.375]
  BACKBONE:
    NAME: build_retinanet_resnet_fpn_backbone
  RESNETS:
    DEPTH: 50
    STRIDE_IN_1X1: False
    OUT_FEATURES: [res3, res4, res5]
  FPN:
    IN_FEATURES: [res3, res4, res5]
  ANCHOR_GENERATOR:
    SIZES: # 4 strides, times 2^0, 2^(1/3) and 2^(2/3)
      - [32, 40.31747359663594, 50.79683366298238]
      - [64, 80.63494719327188, 101.59366732596476]
      - [128, 161.26989438654377, 203.18733465192952]
      - [256, 322.53978877308754, 406.37466930385904]
      - [512, 645.0795775461751, 812.7493386077181]
  RETINANET:
    SMOOTH_L1_LOSS_BETA: 0.0
DATASETS:
  TRAIN: [coco_2017_train]
  TEST: [coco_2017_val]
DATALOADER:
  FILTER_EMPTY_ANNOTATIONS: False # images without objects train as background
INPUT:
  FORMAT: RGB
  MIN_SIZE_TRAIN: [800]
SOLVER:
  IMS_PER_BATCH: 16
  BASE_LR: 0.01
  STEPS: [60000, 80000]
  MAX_ITER: 90000
  # What those were tuned as. A key that keeps its value here follows a change of batch or length.
  REFERENCE: {IMS_PER_BATCH: 16, BASE_LR: 0.01, STEPS: [60000, 80000], MAX_ITER: 90000, WARMUP_ITERS: 1000}
  IMS_PER_PASS: 2 # as on each of the paper's 8 GPUs; fewer GPUs take more passes
  MAX_GRAD_NORM: 10.0
TEST:
  EVAL_PERIOD: -1 # as often as costs about 3% of the run
  AUG: # with TEST.AUG.ENABLED, each size and its mirror image
    MIN_SIZES: [400, 500, 600, 700, 900, 1000, 1100, 1200]
    MAX_SIZE: 2000
