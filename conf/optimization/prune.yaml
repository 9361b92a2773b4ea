# Zeroes the smallest half of all weights, ranked across modules, without training.
global_config:
  prune: {sparsity: 0.5, scope: global}
