# 4-bit weights in groups of 32. GPTQ lets later weights make up for each rounding error, which
# plain rounding (int4_round) leaves as it is. Inputs stay float.
global_config:
  quantize: {bits: 4, group_size: 32, symmetric: false, algorithm: gptq}
