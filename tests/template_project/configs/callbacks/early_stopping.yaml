early_stopping:
  _target_: lightning.pytorch.callbacks.EarlyStopping
  monitor: ???
  mode: max
  patience: 20
