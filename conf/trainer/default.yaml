# Any argument of lightning.Trainer can be set here or by an override.
max_epochs: ${oc.select:model.default_epochs,10}  # 0 for model=hf
accelerator: auto
devices: 1
