# ./run builds this, with the builds for CUDA 12 where it finds an NVIDIA driver.
name: fsaf
channels:
  - conda-forge
dependencies:
  # The newest for which conda-forge has Detectron2. simplejpeg and ONNX Runtime have no 3.15 build.
  - python>=3.12,<3.15
  - detectron2=0.6
  - pytorch=2.10 # Each build of Detectron2 fits one version.
  - torchvision
  - fvcore
  - pycocotools
  - pip
  - pip:
      - opencv-python-headless # conda-forge's default build brings all of Qt
      - av
      - defusedxml
      - hotcoco
      - huggingface_hub
      - msgspec
      - onnx
      - onnxruntime
      - onnxscript
      - pillow-heif
      - safetensors
      - simplejpeg
      - timm
      - scipy # for the studies' intervals
      - pytest
      - pytest-xdist
      - playwright # drives the system's Chromium
      - hypothesis
      - openvino # Tests run the exports in it.
      - supervision # for examples/count_crossings.py
      - rich # for the same, as `trackers` needs it
      - ruff
      - mypy
      - import-linter
      - types-PyYAML
