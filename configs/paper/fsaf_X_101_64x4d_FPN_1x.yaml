_BASE_: fsaf_R_101_FPN_1x.yaml
MODEL:
  WEIGHTS: hf://timm/resnext101_64x4d.tv_in1k
  RESNETS:
    NUM_GROUPS: 64
    WIDTH_PER_GROUP: 4
