_target_: src.rings_module.RingsModule
net:
  _target_: src.rings_module.DenseNet
  width: 32
optimizer:
  _target_: torch.optim.Adam
  _partial_: true
  lr: 0.02
scheduler:
  _target_: torch.optim.lr_scheduler.ReduceLROnPlateau
  _partial_: true
  factor: 0.5
  patience: 0
compile: false
