# @package _global_
# Two pretraining stages grow the network before the whole one trains.
defaults:
  - override /model: mlp

name: growing
model:
  hidden: [256, 256, 256]
pretrain:
  - {epochs: 2, model: {hidden: [256]}}
  - {epochs: 2, model: {hidden: [256, 256]}}
trainer:
  max_epochs: 10
