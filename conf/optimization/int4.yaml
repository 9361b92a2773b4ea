# 4-bit weights in groups of 32, on ranges that minimise the error. Inputs stay float.
global_config:
  quantize: {bits: 4, group_size: 32, symmetric: false, range: mse}
