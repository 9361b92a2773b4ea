# Zeroes the smallest half of each weight, and fine-tunes the rest to make up for it.
global_config:
  prune: {sparsity: 0.5}
finetune: {epochs: 2}
