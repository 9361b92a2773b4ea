_target_: src.rings_datamodule.RingsDataModule
data_dir: ${paths.data_dir}
split: [384, 96, 96]
batch_size: 32
num_workers: 0
