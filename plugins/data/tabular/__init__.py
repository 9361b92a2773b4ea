"""Turn tables into tensors. `splits` shows the steps for training, `new_rows` for predicting."""
