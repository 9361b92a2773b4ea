_target_: runner_plugins.models.binary_cnn.binary_cnn
input_shape: null  # null: from the data
num_outputs: null
channels: [64, 64, 128]
hidden: 256
