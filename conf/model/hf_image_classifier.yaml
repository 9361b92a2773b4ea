_target_: runner_plugins.models.hugging_face.image_classifier
name: microsoft/resnet-50  # a hub name or a folder
input_shape: null  # null: from the data
num_outputs: null
