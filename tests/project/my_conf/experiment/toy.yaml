# @package _global_
defaults:
  - override /model: toy
  - override /data: toy
  - override /exporter: none
  - override /optimization: none

trainer: {max_epochs: 3}
optimizer: {lr: 0.03}
runtime: {mode: default}
observers: [logging, progress, lr_monitor, trouble]
callbacks:
  trouble: {_target_: trouble.Trouble}
