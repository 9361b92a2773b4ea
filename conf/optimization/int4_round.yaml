# 4-bit weights in groups of 32, rounded to the nearest. It needs no calibration data.
global_config:
  quantize: {bits: 4, group_size: 32, symmetric: false}
