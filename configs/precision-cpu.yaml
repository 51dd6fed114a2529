# yaml-language-server: $schema=schema.json
# Placed precision against int8 throughout. An error of 1 rules nothing out, so that cell has every
# layer in whichever format is fastest for it: int8, wherever that pays.
# To make the models and their calls: python -m scripts.benchmarks.precision_models models minilm resnet50
title: "Placed precision against all-int8, CPU"
target: cpu
models:
  - {model: ../models/minilm.onnx, inputs: ../models/minilm.data/calibration}
  - {model: ../models/resnet50.onnx, inputs: ../models/resnet50.data/calibration}
backends: [tvm-tiled]
search: op
precision: int8
max_error: [0.01, 0.02, 0.05, 1]
repeats: 7
peers: true
