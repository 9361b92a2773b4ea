_target_: runner_plugins.data.digits.Digits
batch_size: 32
num_workers: 0
