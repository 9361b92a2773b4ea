# @package _global_
defaults:
  - override /data: rings
  - override /model: rings
  - override /callbacks: default
  - override /trainer: default

tags: [rings, wide]
seed: 11
trainer:
  max_epochs: 5
  gradient_clip_val: 1.0
model:
  net:
    width: 48
# For a logger that the command may choose.
logger:
  tensorboard:
    name: ${tags.1}
