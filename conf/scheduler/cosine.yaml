_target_: torch.optim.lr_scheduler.CosineAnnealingLR
# Null takes the length of the training, in optimizer steps.
T_max: null
