# Any argument of lightning.Trainer can be set here or by an override.
max_epochs: 10
accelerator: auto
devices: 1
