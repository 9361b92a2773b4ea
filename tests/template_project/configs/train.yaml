# @package _global_
defaults:
  - _self_
  - data: rings
  - model: rings
  - callbacks: default
  - logger: null
  - trainer: default
  - paths: default
  - extras: default
  - hydra: default
  - experiment: null
  - optional local: default
  - debug: null

task_name: train
tags: [dev]
train: true
test: true
ckpt_path: null
seed: null
