# @package _global_
# microsoft/resnet-50 to an int8 ONNX file. Give data.path: folders of images, by ImageNet label.
defaults:
  - override /model: hf_image_classifier
  - override /data: image_folder
  - override /optimization: int8

name: resnet50
model: {name: microsoft/resnet-50}
trainer: {max_epochs: 0}
data: {batch_size: 8}
calibration: {batches: 4}
runtime: {mode: default}

optimization:
  global_config:
    quantize: {algorithm: gptq, activation_range: mse}
  module_name_configs:
    # These weights are unusually sensitive in the first layers, which hold 1% of them.
    resnet.embedder: null
    resnet.encoder.stages.0: null
    classifier: {quantize: {bits: 8, group_size: 32}}
