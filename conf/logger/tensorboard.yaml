_target_: lightning.pytorch.loggers.TensorBoardLogger
# Null takes the run directory.
save_dir: null
name: tensorboard
version: ""
default_hp_metric: false
