# @package _global_
# DistilBERT for SST-2 to an int8 ONNX file. Give data.path: a CSV with the columns text and label.
defaults:
  - override /model: hf_text_classifier
  - override /data: csv
  - override /optimization: int8

name: distilbert
trainer: {max_epochs: 0}
data: {target: label, text: text}
calibration: {batches: 2}
runtime: {mode: default}

# A transformer's activations have outliers, which a range for each batch follows better.
optimization:
  global_config:
    quantize: {dynamic: true}
