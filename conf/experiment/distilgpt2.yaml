# @package _global_
# GPTQ on a pretrained language model, without training. It needs the `hf` extra, and Debian's
# dict-devil or another text as data.path.
defaults:
  - override /model: hf_causal_lm
  - override /data: text
  - override /optimization: llm_int4

name: distilgpt2
trainer: {max_epochs: 0}
data: {path: /usr/share/dictd/devil.dict.dz}
