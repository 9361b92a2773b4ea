# The LightningModule brings its own train_dataloader, val_dataloader and test_dataloader.
_target_: null
batch_size: null
