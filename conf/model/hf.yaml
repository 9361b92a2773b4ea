_target_: runner_plugins.models.hf.model.load
name: null  # a hub name or a folder
revision: null  # a commit, a branch or a tag; null: the newest
dtype: null  # float32, bfloat16 or float16; null: float32
input_shape: null  # null: from the data
num_outputs: null
default_epochs: 0  # trainer.max_epochs, unless that is given
