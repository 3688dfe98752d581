# The paper: both branches, online selection.
_BASE_: Base-FSAF.yaml
MODEL:
  FSAF:
    ANCHOR_BASED: True
    ANCHOR_FREE: True
    SELECTION: online
