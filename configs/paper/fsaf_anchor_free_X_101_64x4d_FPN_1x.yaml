_BASE_: fsaf_X_101_64x4d_FPN_1x.yaml
MODEL:
  FSAF:
    ANCHOR_BASED: False
    LOSS_WEIGHT: 1.0 # λ, with no other branch to weigh against
