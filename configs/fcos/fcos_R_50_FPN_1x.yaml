# Detectron2's FCOS on the same backbone, pyramid, data and schedule as FSAF.
_BASE_: ../Base-FSAF.yaml
MODEL:
  META_ARCHITECTURE: FCOS
  RETINANET:
    NORM: GN
    NMS_THRESH_TEST: 0.6
  FSAF:
    CENTERNESS: True
