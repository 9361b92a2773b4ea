_target_: runner_plugins.models.mlp.MLP
input_shape: null  # null: from the data
num_outputs: null
hidden: [300, 100]
