_BASE_: ../fsaf_R_50_FPN_1x.yaml
MODEL:
  FSAF:
    ANCHOR_FREE: False
