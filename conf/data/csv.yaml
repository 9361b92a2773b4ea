_target_: runner_plugins.data.csv.Csv
path: null  # a file, or a folder with train.csv, test.csv and optionally val.csv
target: null  # the column to predict
kind: null  # classification or regression; null: from the target's values
classes: null  # the labels in the order of the model's outputs, or `sorted`
ignore: []
categorical: []  # columns whose numbers are categories
standardize: true
encoding: null  # such as cp1251; null: Unicode, else a guess with a warning
decimal: null  # point or comma; null: from the file
text: null  # the column that a Hugging Face model reads
length: null  # tokens of a text; null: the longest one's, up to 512
pretrained: ${oc.select:model.name,null}  # whose tokenizer and labels to use
batch_size: 32
num_workers: 0
