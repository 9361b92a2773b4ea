defaults:
  - _self_
  - model: cnn
  - data: digits
  - trainer: default
  - optimizer: adamw
  - scheduler: one_cycle
  - logger: csv
  - callbacks: [logging, progress]
  - optimization: int8
  - exporter: onnx
  - exporters: []
  - experiment: null

task: train
name: run
seed: 0
output_root: outputs
run: null
fresh: false
weights: null
plugins: []
compile: false
pretrain: []
callbacks: {}
# Several exporters by name. If there are any, they take the place of `exporter`.
exporters: {}
# Callbacks that only watch. Adding or removing them keeps the run directory.
observers: [logging, progress, lr_monitor]

objective:
  kind: null
  loss: null
  metrics: {}
  score: null
  mode: null
  target: null
  outputs: logits

resume:
  load: null
  load_epoch: 0
  start_epoch: auto
  start_batch: null

checkpoint:
  every_n_steps: null
  every_seconds: 15
  keep_last: 2
  keep_best: 2
  keep_epochs: []

calibration:
  batches: 16

export:
  free_axes: auto

runtime:
  mode: inference_auto
  weights: auto

benchmark:
  batch_size: 1
  threads: 1
  tolerance: 0.01

predict:
  input: null
  output: null

generate:
  prompt: null
  max_tokens: 128
  chat: false
  file: null
