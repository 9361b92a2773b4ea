_target_: runner_plugins.data.audio_folder.AudioFolder
path: null  # *.wav or CLASS/*.wav, or the same below train/, test/ and optionally val/
sample_rate: null  # in Hz, for a model of your own; null: 16000
classes: null  # the labels in the order of the model's outputs, or `sorted`
pretrained: ${oc.select:model.name,null}  # whose feature extractor and labels to use
batch_size: 4
num_workers: 0
