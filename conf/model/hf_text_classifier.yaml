_target_: runner_plugins.models.hugging_face.text_classifier
name: distilbert/distilbert-base-uncased-finetuned-sst-2-english  # a hub name or a folder
revision: null  # a commit, a branch or a tag; null: the newest
input_shape: null  # null: from the data
num_outputs: null
