_BASE_: ../paper/fsaf_anchor_free_R_50_FPN_1x.yaml
MODEL:
  FSAF:
    CENTERNESS: True
