_target_: torch.optim.lr_scheduler.ReduceLROnPlateau
monitor: val_loss
mode: min
factor: 0.5
patience: 2
