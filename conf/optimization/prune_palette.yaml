# Stacked: gradual pruning, then 16 values for the weights that are left.
global_config:
  prune: {sparsity: 0.75, scope: global, schedule: polynomial}
  palettize: {bits: 4, begin: 0.7}
finetune: {epochs: 3, lr: 0.001}
