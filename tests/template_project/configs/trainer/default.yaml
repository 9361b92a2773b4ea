_target_: lightning.pytorch.trainer.Trainer
default_root_dir: ${paths.output_dir}
min_epochs: 1
max_epochs: 6
accelerator: cpu
devices: 1
deterministic: false
