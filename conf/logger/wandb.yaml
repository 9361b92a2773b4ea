_target_: lightning.pytorch.loggers.WandbLogger
project: ${oc.env:WANDB_PROJECT,shrink-runner}
entity: null
# Null takes the run directory's name, and the run directory.
name: null
save_dir: null
group: null
tags: null
offline: false
