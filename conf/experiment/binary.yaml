# @package _global_
# Binary weights and inputs in all but the first and last layer, trained so from the first step.
defaults:
  - override /model: binary_cnn
  - override /data: fashion_mnist
  - override /optimization: binary

name: binary
trainer: {max_epochs: 5}
