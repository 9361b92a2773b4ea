_target_: runner_plugins.models.resnet.ResNet18
input_shape: null  # null: from the data
num_outputs: null
width: 64
