_target_: runner_plugins.data.lines.Lines
path: null  # one text a line; or a folder with train.txt, test.txt and optionally val.txt
encoding: null  # such as cp1251; null: Unicode, else a guess with a warning
length: null  # tokens that a text is cut to; null: the model's limit, up to 512
pretrained: ${oc.select:model.name,null}  # whose tokenizer to use
batch_size: 32
num_workers: 0
