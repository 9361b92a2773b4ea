# Searches for a rule for each module. Rules under module_name_configs and module_type_configs
# stay as they are given.
max_drop: null  # in the score's units; with no budget at all, 1% of the float model's score
confidence: null  # that max_drop holds on new data; null is 0.9, and 0.5 leaves no margin
max_bytes: null  # of the packed file
minimize: size  # or latency

# What a module may get, besides staying float. Files are entropy-coded, so grids of equal width
# but different spacing give different sizes. Where gptq or sparsegpt can't serve, as in
# embeddings, plain rounding and magnitudes do.
candidates:
  size:
    - quantize: {bits: 2, algorithm: gptq}
    - quantize: {bits: 3, algorithm: gptq}
    - quantize: {bits: 4, algorithm: gptq}
    - quantize: {bits: 5, algorithm: gptq}
    - quantize: {bits: 6, algorithm: gptq}
    - quantize: {bits: 7}
    - quantize: {bits: 8}
    - quantize: {bits: 2, symmetric: false, algorithm: gptq}
    - quantize: {bits: 3, symmetric: false, algorithm: gptq}
    - quantize: {bits: 4, symmetric: false, algorithm: gptq}
    - quantize: {bits: 5, symmetric: false, algorithm: gptq}
    - quantize: {bits: 6, symmetric: false}
    - quantize: {bits: 7, symmetric: false}
    - quantize: {bits: 8, symmetric: false}
    - quantize: {bits: 2, per_channel: false, algorithm: gptq}
    - quantize: {bits: 3, per_channel: false, algorithm: gptq}
    - quantize: {bits: 4, per_channel: false, algorithm: gptq}
    - quantize: {bits: 5, per_channel: false, algorithm: gptq}
    - quantize: {bits: 6, per_channel: false, algorithm: gptq}
    - quantize: {bits: 7, per_channel: false, algorithm: gptq}
    - quantize: {bits: 8, per_channel: false, algorithm: gptq}
    - quantize: {bits: 2, per_channel: false, symmetric: false, algorithm: gptq}
    - quantize: {bits: 3, per_channel: false, symmetric: false, algorithm: gptq}
    - quantize: {bits: 2, group_size: 128, algorithm: gptq}
    - quantize: {bits: 3, group_size: 128, symmetric: false, algorithm: gptq}
    - quantize: {bits: 4, group_size: 128, symmetric: false, algorithm: gptq}
    - quantize: {bits: 5, group_size: 128, symmetric: false}
    - quantize: {bits: 6, group_size: 128, symmetric: false}
    - quantize: {bits: 8, group_size: 128, symmetric: false}
    - quantize: {bits: 4, group_size: 32, symmetric: false}
    - quantize: {bits: 5, group_size: 32, symmetric: false}
    - palettize: {bits: 1}
    - palettize: {bits: 2}
    - palettize: {bits: 3}
    - palettize: {bits: 4}
    - palettize: {bits: 5}
    - palettize: {bits: 6}
    - palettize: {bits: 7}
    - palettize: {bits: 8}
    - prune: {sparsity: 0.5}
    - prune: {sparsity: 0.75}
    - prune: {sparsity: 0.9}
    - {prune: {sparsity: 0.5}, palettize: {bits: 3}}
    - {prune: {sparsity: 0.75}, palettize: {bits: 2}}
    - {prune: {sparsity: 0.9}, palettize: {bits: 1}}
    - {prune: {sparsity: 0.99}, palettize: {bits: 1}}
    - {prune: {sparsity: 0.75, algorithm: sparsegpt}, quantize: {bits: 3, per_channel: false, algorithm: gptq}}
    - {prune: {sparsity: 0.9, algorithm: sparsegpt}, quantize: {bits: 3, per_channel: false, algorithm: gptq}}
    - {prune: {sparsity: 0.97, algorithm: sparsegpt}, palettize: {bits: 2}}
  # The forms that kernels compute in.
  latency:
    - quantize: {bits: 8, activation_bits: 8}
    - quantize: {bits: 8, activation_bits: 8, dynamic: true}
    - quantize: {bits: 8}
    - quantize: {bits: 4, algorithm: gptq}
    - quantize: {bits: 4, group_size: 128, symmetric: false, algorithm: gptq}
    - quantize: {bits: 4, group_size: 32, symmetric: false, algorithm: gptq}
    - quantize: {bits: 2, group_size: 32, symmetric: false, algorithm: gptq}
    - palettize: {bits: 4}
    - prune: {sparsity: 0.75, algorithm: sparsegpt}
    - prune: {sparsity: 0.9, algorithm: sparsegpt}
    - prune: {sparsity: 0.97, algorithm: sparsegpt}
