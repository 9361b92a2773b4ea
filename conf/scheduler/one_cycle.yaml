_target_: torch.optim.lr_scheduler.OneCycleLR
# Null takes the learning rate of the optimizer, and the length of the training.
max_lr: null
total_steps: null
