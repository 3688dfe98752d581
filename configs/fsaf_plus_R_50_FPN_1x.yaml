# Our best recipe. It keeps online selection and departs from the paper in the rest.
_BASE_: Base-FSAF.yaml
MODEL:
  RETINANET:
    NORM: GN
    NMS_THRESH_TEST: 0.6
  FSAF:
    ANCHOR_BASED: False
    LOSS_WEIGHT: 1.0
    EFFECTIVE_SCALE: 0.4
    IGNORE_SCALE: 0.0
    CLS_LOSS: quality_focal
    BOX_LOSS: giou
    BOX_LOSS_WEIGHT: 2.0
    BOX_BIAS: 1.0
SOLVER: # the 1x schedule's pictures, in twice as many steps
  IMS_PER_BATCH: 8
  STEPS: [120000, 160000]
  MAX_ITER: 180000
  REFERENCE: {IMS_PER_BATCH: 8, STEPS: [120000, 160000], MAX_ITER: 180000}
  IMS_PER_PASS: 4
