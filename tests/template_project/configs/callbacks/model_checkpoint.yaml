model_checkpoint:
  _target_: lightning.pytorch.callbacks.ModelCheckpoint
  dirpath: null
  filename: epoch_{epoch:03d}
  auto_insert_metric_name: false
  monitor: null
  mode: max
  save_last: true
