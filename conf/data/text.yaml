_target_: runner_plugins.data.text.Text
path: null  # a file, or a folder with train.txt, test.txt and optionally val.txt
encoding: null  # such as cp1251; null: Unicode, else a guess with a warning
length: 128  # tokens in a sample
pretrained: ${oc.select:model.name,null}  # whose tokenizer to use; null: UTF-8 bytes
batch_size: 4
num_workers: 0
