# @package _global_
# Deep Compression (Han, Mao and Dally, 2016) of a 784-300-100-10 network: prune gradually, share
# the weights that are left through a palette, and let the packed file entropy-code both.
defaults:
  - override /model: mlp
  - override /data: fashion_mnist
  - override /optimization: none

name: deep_compression
trainer: {max_epochs: 20}
data: {batch_size: 256}

optimization:
  module_name_configs:
    fc1:
      prune: {sparsity: 0.955, schedule: polynomial, end: 0.55, updates: 60}
      palettize: {bits: 4, begin: 0.75}
    fc2:
      prune: {sparsity: 0.92, schedule: polynomial, end: 0.55, updates: 60}
      palettize: {bits: 4, begin: 0.75}
    head:
      prune: {sparsity: 0.6, schedule: polynomial, end: 0.55, updates: 60}
      palettize: {bits: 5, begin: 0.75}
  finetune: {epochs: 20, lr: 0.003, distillation: 0.5}
