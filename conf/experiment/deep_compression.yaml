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
      prune: {sparsity: 0.94, schedule: polynomial, end: 0.7, updates: 60}
      palettize: {bits: 4, begin: 0.88}
    fc2:
      prune: {sparsity: 0.91, schedule: polynomial, end: 0.7, updates: 60}
      palettize: {bits: 4, begin: 0.88}
    head:
      prune: {sparsity: 0.5, schedule: polynomial, end: 0.7, updates: 60}
      palettize: {bits: 5, begin: 0.88}
  finetune:
    epochs: 24
    lr: 0.015
    optimizer: {weight_decay: 0.1}
    distillation: 0.7
    temperature: 4
