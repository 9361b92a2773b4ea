# @package _global_
# Deep Compression (Han, Mao and Dally, 2016) of a 784-300-100-10 network: prune gradually, share
# the weights that are left through a palette, and let the packed file entropy-code both.
defaults:
  - override /model: mlp
  - override /data: fashion_mnist
  - override /optimization: none

name: deep_compression
trainer: {max_epochs: 25}
data: {batch_size: 256}
optimizer: {weight_decay: 0.2, fused: true}

optimization:
  module_name_configs:
    fc1:
      prune: {sparsity: 0.957, schedule: polynomial, end: 0.55, updates: 60}
      palettize: {bits: 4, begin: 0.8}
    fc2:
      prune: {sparsity: 0.93, schedule: polynomial, end: 0.55, updates: 60}
      palettize: {bits: 4, begin: 0.8}
    head:
      prune: {sparsity: 0.6, schedule: polynomial, end: 0.55, updates: 60}
      palettize: {bits: 5, begin: 0.8}
  finetune:
    epochs: 30
    lr: 0.006
    optimizer: {weight_decay: 0.1}
    distillation: 0.5
    temperature: 4
