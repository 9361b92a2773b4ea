# For language models: GGUF's Q8_0, 8.5 bits a weight, throughout. It needs no calibration.
global_config:
  quantize: {bits: 8, group_size: 32, grid: signed}
