defaults:
  - model_checkpoint
  - early_stopping
  - _self_

model_checkpoint:
  dirpath: ${paths.output_dir}/checkpoints
  monitor: val/acc
early_stopping:
  monitor: val/acc
