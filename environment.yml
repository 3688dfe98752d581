# ./run builds this, with Detectron2's CUDA build where it finds an NVIDIA driver.
name: fsaf
channels:
  - conda-forge
dependencies:
  - python=3.12
  - detectron2=0.6
  - pytorch=2.10
  - torchvision
  - fvcore
  - pycocotools
  - pip
  - pip:
      - opencv-python-headless # conda-forge's default build brings all of Qt
      - defusedxml
      - hotcoco
      - huggingface_hub
      - msgspec
      - onnx
      - onnxruntime
      - onnxscript
      - safetensors
      - pytest
      - playwright # drives the system's Chromium
      - hypothesis
      - timm # the tests compare backbones with its own
      - ruff
      - mypy
      - import-linter
      - types-PyYAML
