# Two of every four weights pruned by SparseGPT, without training.
global_config:
  prune: {pattern: n_m, algorithm: sparsegpt}
