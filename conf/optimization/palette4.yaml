# Each weight is one of 16 values that k-means finds for its tensor.
global_config:
  palettize: {bits: 4}
