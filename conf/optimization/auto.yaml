# Searches for a rule for each module. Rules under module_name_configs and module_type_configs
# stay as they are given.
max_drop: null  # in the score's units; with no budget at all, 1% of the float model's score
confidence: null  # that max_drop holds on new data; null is 0.9, and 0.5 leaves no margin
max_bytes: null  # of the packed file
minimize: size  # or latency

# What a module may get, besides staying float. Where rate, gptq or sparsegpt can't serve, as in
# attention, plain rounding and magnitudes do.
candidates:
  size:
    # From about 7 bits a weight in the file down to next to none.
    - quantize: {algorithm: rate, step: 0.03}
    - quantize: {algorithm: rate, step: 0.045}
    - quantize: {algorithm: rate, step: 0.065}
    - quantize: {algorithm: rate, step: 0.09}
    - quantize: {algorithm: rate, step: 0.12}
    - quantize: {algorithm: rate, step: 0.16}
    - quantize: {algorithm: rate, step: 0.2}
    - quantize: {algorithm: rate, step: 0.25}
    - quantize: {algorithm: rate, step: 0.32}
    - quantize: {algorithm: rate, step: 0.4}
    - quantize: {algorithm: rate, step: 0.5}
    - quantize: {algorithm: rate, step: 0.63}
    - quantize: {algorithm: rate, step: 0.8}
    - quantize: {algorithm: rate, step: 1}
    - quantize: {algorithm: rate, step: 1.2}
    - quantize: {algorithm: rate, step: 1.4}
    - quantize: {algorithm: rate, step: 1.7}
    - quantize: {algorithm: rate, step: 2}
    - quantize: {algorithm: rate, step: 2.4}
    - quantize: {algorithm: rate, step: 2.8}
    - quantize: {algorithm: rate, step: 3.3}
    - quantize: {algorithm: rate, step: 4}
    - quantize: {algorithm: rate, step: 4.7}
    - quantize: {algorithm: rate, step: 5.6}
    - quantize: {algorithm: rate, step: 7}
    - quantize: {algorithm: rate, step: 10}
    # For weights whose channels or groups differ much in size.
    - quantize: {bits: 3, algorithm: gptq}
    - quantize: {bits: 4, algorithm: gptq}
    - quantize: {bits: 5, algorithm: gptq}
    - quantize: {bits: 6}
    - quantize: {bits: 8}
    - quantize: {bits: 4, group_size: 32, symmetric: false}
    - quantize: {bits: 8, group_size: 128, symmetric: false}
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
