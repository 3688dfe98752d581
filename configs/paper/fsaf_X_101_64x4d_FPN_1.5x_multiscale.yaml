# The paper's best result: the same training, with multi-scale and flip testing.
_BASE_: fsaf_X_101_64x4d_FPN_1.5x.yaml
TEST:
  AUG:
    ENABLED: True
