_BASE_: fcos_R_50_FPN_1x.yaml
MODEL:
  FSAF:
    CENTERNESS: False
