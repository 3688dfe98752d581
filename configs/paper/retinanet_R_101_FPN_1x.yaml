_BASE_: fsaf_R_101_FPN_1x.yaml
MODEL:
  FSAF:
    ANCHOR_FREE: False
