_target_: runner_plugins.models.hugging_face.image_classifier
name: microsoft/resnet-50  # a hub name or a folder
revision: null  # a commit, a branch or a tag; null: the newest
input_shape: null  # null: from the data
num_outputs: null
