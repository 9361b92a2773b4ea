# As int4, but each rounding error is made up for by the weights that are rounded later.
global_config:
  quantize: {bits: 4, group_size: 32, symmetric: false, algorithm: gptq}
