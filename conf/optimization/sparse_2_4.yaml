# Two of every four weights pruned by SparseGPT, without training. Small first layers and
# embeddings suffer most: give them a rule of null.
global_config:
  prune: {pattern: n_m, algorithm: sparsegpt}
