_target_: runner_plugins.data.table.TableSource
path: null  # CSV, TSV, JSON Lines or Parquet; or a folder with train.*, test.* and optionally val.*
target: null  # the column to predict; null: no labels
kind: null  # classification or regression; null: from the target's values
classes: null  # the labels in the order of the model's outputs, or `sorted`
ignore: []
categorical: []  # columns whose numbers are categories
standardize: true
missing: null  # error, drop or fill; null: error
header: null  # false: the columns are 0, 1, 2 and so on; null: there is one, and it is checked
delimiter: null  # a character, or tab, space, comma or semicolon; null: from the file
quotes: null  # false: quotes are plain text; true: they enclose cells; null: from the file
decimal: null  # point or comma; null: from the file
encoding: null  # such as cp1251; null: Unicode, else a guess with a warning
text: null  # the column that a Hugging Face model reads, or [first, second] for pairs
length: null  # tokens that a text is cut to; null: the model's limit, up to 512
pretrained: ${oc.select:model.name,null}  # whose tokenizer and labels to use
batch_size: 32
num_workers: 0
