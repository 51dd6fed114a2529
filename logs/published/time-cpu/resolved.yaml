backends:
- [onnxruntime, openvino, onednn, tvm-tiled]
target: cpu
input_shapes: null
dims: null
inputs: null
fix: null
state: null
read: null
seed: 0
cpu: null
search: [op]
threads: null
time_budget: 60.0
tune_trials: null
precision: null
max_error: null
metric: l2
atol: 0.0
rtol: null
pin: null
rewrites: [auto]
placement: null
report: null
cache_dir: null
cluster: null
batching: true
dry_run: false
race: true
require_speedup: null
function: null
format: 1
title: Optimization time, CPU
models:
- backends:
  - [onnxruntime, openvino, onednn, tvm-tiled, mkl]
  input_shapes: null
  dims: null
  inputs: null
  fix: null
  state: null
  read: null
  metric: null
  pin: null
  model: workload:bert
  name: null
- {backends: null, input_shapes: null, dims: null, inputs: null, fix: null, 
    state: null, read: null, metric: null, pin: null, model: workload:dcgan, 
    name: null}
- {backends: null, input_shapes: null, dims: null, inputs: null, fix: null, 
    state: null, read: null, metric: null, pin: null, model: workload:nasnet-a, 
    name: null}
- {backends: null, input_shapes: null, dims: null, inputs: null, fix: null, 
    state: null, read: null, metric: null, pin: null, model: 
    workload:resnet3d-50, name: null}
- {backends: null, input_shapes: null, dims: null, inputs: null, fix: null, 
    state: null, read: null, metric: null, pin: null, model: workload:resnext50, 
    name: null}
batch_sizes: null
cache: [cold, warm]
builds: 1
repeats: 0
peers: false
reuse_builds: true
timeout: 86400
