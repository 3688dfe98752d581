_BASE_: fsaf_X_101_64x4d_FPN_1x.yaml
MODEL:
  FSAF:
    ANCHOR_FREE: False
