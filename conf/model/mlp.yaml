_target_: runner_plugins.models.mlp.MLP
input_shape: null  # null: from the data
num_outputs: null
target_scale: null  # regression: [mean, deviation] of each target; [] for none
hidden: [300, 100]
