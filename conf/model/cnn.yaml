_target_: runner_plugins.models.cnn.CNN
input_shape: null  # null: from the data
num_outputs: null
channels: [16, 32, 64]
hidden: 128
