_target_: runner_plugins.models.hugging_face.causal_lm
name: distilbert/distilgpt2  # a hub name or a folder
revision: null  # a commit, a branch or a tag; null: the newest
input_shape: null  # null: from the data
