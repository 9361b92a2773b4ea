# @package _global_
# The network of deep_compression, fine-tuned with a penalty on the bits of its weights. Nothing is
# pruned by rule: most weights end at zero, where the packed file spends next to nothing on them.
defaults:
  - override /model: mlp
  - override /data: fashion_mnist
  - override /optimization: none

name: bit_penalty
trainer: {max_epochs: 25}
data: {batch_size: 256}
optimizer: {weight_decay: 0.2, fused: true}

optimization:
  module_name_configs:
    fc1: {quantize: {step: 3.5, penalty: 0.04}}
    fc2: {quantize: {step: 2.5, penalty: 0.04}}
    head: {quantize: {step: 0.5, penalty: 0.01}}
  finetune:
    epochs: 24
    lr: 0.004
    optimizer: {weight_decay: 0.01}
    distillation: 0.7
    temperature: 4
