_target_: runner_plugins.data.npz.Npz
path: null  # holds x_train, y_train, x_test, y_test and optionally x_val, y_val; or no y at all
batch_size: 64
num_workers: 0
