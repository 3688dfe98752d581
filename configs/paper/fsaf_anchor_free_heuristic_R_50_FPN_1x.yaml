_BASE_: fsaf_anchor_free_R_50_FPN_1x.yaml
MODEL:
  FSAF:
    SELECTION: heuristic
