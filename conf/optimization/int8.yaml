# 8-bit weights per output channel, and 8-bit inputs on calibrated ranges.
global_config:
  quantize: {bits: 8, activation_bits: 8}
